//! A tensor's values as a checkpoint has them, and how they become a weight's bytes.

use crate::error::Result;
use crate::sources::{Conversion, Entry, Extent, Home, STRETCH, Span, Spill};
use tch::{Device, Kind, Tensor};

/// What a quantised matrix is multiplied by.
#[derive(Clone)]
pub struct Scale {
    origin: Origin,
    /// The rows and columns that share a factor.
    block: [i64; 2],
}

#[derive(Clone)]
pub struct Origin {
    pub entry: Entry,
    stored: Kind,
    /// The dtype that the weight is to have.
    pub kind: Kind,
    scale: Option<Box<Scale>>,
}

/// An origin without its shape, in few bytes.
pub enum Compact {
    Plain { extent: Extent, stored: Kind, kind: Kind },
    Other(Box<Origin>),
}

impl Compact {
    pub fn new(origin: Origin) -> Self {
        match origin {
            Origin { entry: Entry { extent, strides: None, .. }, stored, kind, scale: None } => {
                Self::Plain { extent, stored, kind }
            }
            other => Self::Other(Box::new(other)),
        }
    }

    pub fn with_shape(&self, shape: &[i64]) -> Origin {
        match *self {
            Self::Plain { ref extent, stored, kind } => {
                Origin { entry: Entry::new(extent.clone(), Ok(stored), shape.to_vec()), stored, kind, scale: None }
            }
            Self::Other(ref origin) => (**origin).clone(),
        }
    }
}

impl Scale {
    /// The keys under which quantisers store the factor for a weight.
    pub fn keys(weight: &str) -> [String; 4] {
        let (module, leaf) = weight.split_at(weight.rfind('.').map_or(0, |dot| dot + 1));
        [
            format!("{weight}_scale"),
            format!("{weight}_scale_inv"),
            format!("{module}scale_{leaf}"),
            format!("{module}scale"),
        ]
    }

    /// The error says what is wrong with the scale for a weight of this shape.
    pub fn new(entry: &Entry, shape: &[i64]) -> Result<Self, String> {
        let origin = Origin::new(entry, None, None).map_err(|problem| format!("which {problem}"))?;
        // Blocks divide a dimension evenly, or are of a power of two with the last cut short. It must not be both.
        let block = |size: i64, count: i64| {
            let even = Some(size / count.max(1)).filter(|block| block * count == size);
            let uneven = (0..62).map(|power| 1 << power).find(|block| count > 1 && (size + block - 1) / block == count);
            if even == uneven { even } else { even.xor(uneven) }
        };
        let block = match (shape, &entry.shape[..]) {
            (_, factors) if factors.iter().product::<i64>() == 1 => Some([i64::MAX; 2]),
            (&[rows, columns], &[count]) if count == rows => Some([1, columns]),
            (&[rows, columns], &[down, across]) => block(rows, down).zip(block(columns, across)).map(Into::into),
            _ => None,
        };
        let block = block.filter(|block| !block.contains(&0));
        Ok(Self {
            origin,
            block: block
                .ok_or_else(|| format!("whose shape {:?} does not fit {shape:?} in exactly one way", entry.shape))?,
        })
    }

    /// Multiplies the rows from `first` on.
    fn apply(&self, rows: Tensor, first: i64) -> Result<Tensor> {
        let (rows, factors) = (rows.f_to_kind(Kind::Float)?, self.origin.values()?.f_to_kind(Kind::Float)?);
        if factors.numel() == 1 {
            return Ok(rows.f_mul(&factors.f_reshape([] as [i64; 0])?)?);
        }
        let blocks = |dim: usize, first: i64| {
            let positions = Tensor::f_arange_start(first, first + rows.size()[dim], (Kind::Int64, Device::Cpu))?;
            positions.f_floor_divide_scalar(self.block[dim])
        };
        let factors = factors.f_reshape([factors.size()[0], -1])?.f_index_select(0, &blocks(0, first)?)?;
        Ok(rows.f_mul(&factors.f_index_select(1, &blocks(1, 0)?)?)?)
    }
}

impl Origin {
    /// Without a dtype it keeps the stored one. The error completes a sentence about the tensor.
    pub fn new(entry: &Entry, kind: Option<Kind>, scale: Option<Scale>) -> Result<Self, String> {
        let stored =
            *entry.kind.as_ref().map_err(|dtype| format!("has the dtype {dtype}, which tch does not support"))?;
        Ok(Self { entry: entry.clone(), stored, kind: kind.unwrap_or(stored), scale: scale.map(Box::new) })
    }

    /// Puts values into the spill file, where they stay as they are.
    pub fn spilled(values: &Tensor, spill: &Spill) -> Result<Entry> {
        let (values, kind) = (values.f_detach()?.f_to_device(Device::Cpu)?.f_contiguous()?, values.f_kind()?);
        let bytes = Span { address: values.data_ptr() as usize, len: values.numel() * kind.elt_size_in_bytes() };
        // SAFETY: the tensor is contiguous, and outlives the write.
        Ok(Entry::new(unsafe { spill.write_from(bytes)? }.frozen(), Ok(kind), values.size()))
    }

    /// Whether it is stored in eight bits, and no scale is applied.
    pub fn is_unscaled_bytes(&self) -> bool {
        self.scale.is_none() && self.stored.elt_size_in_bytes() == 1
    }

    pub fn is_scaled(&self) -> bool {
        self.scale.is_some()
    }

    /// The weight's bytes, if they can stream from the checkpoint.
    pub fn in_place(&self) -> Option<Home> {
        let conversion = (self.kind != self.stored).then_some(Conversion { from: self.stored, to: self.kind });
        (self.entry.strides.is_none() && self.scale.is_none())
            .then(|| Home::File(Extent { conversion, ..self.entry.extent.clone() }))
    }

    /// The same, or else a copy of them in the spill file.
    pub fn home(&self, spill: &Spill) -> Result<Home> {
        if let Some(home) = self.in_place() {
            return Ok(home);
        }
        let (item_bytes, elements) = (self.kind.elt_size_in_bytes(), self.entry.shape.iter().product::<i64>() as usize);
        let extent = spill.write_scattered(elements * item_bytes, |write| {
            self.each_part(|first, part| {
                let (part, row_bytes) = (part.f_contiguous()?, elements / self.rows() as usize * item_bytes);
                let bytes = Span { address: part.data_ptr() as usize, len: part.numel() * item_bytes };
                // SAFETY: the tensor is contiguous, and outlives the write.
                write(first as u64 * row_bytes as u64, unsafe { bytes.as_ref() })
            })
        });
        extent.map(Home::File)
    }

    fn rows(&self) -> i64 {
        self.entry.shape.first().map_or(1, |rows| *rows)
    }

    /// Gives `take` a few megabytes of rows at a time, on the CPU, each time with the position of the first.
    pub fn each_part(&self, mut take: impl FnMut(i64, Tensor) -> Result<()>) -> Result<()> {
        let bytes = self.entry.shape.iter().product::<i64>() * self.kind.elt_size_in_bytes() as i64;
        // Any few rows of a transposed matrix are spread over all of it.
        let step =
            if self.entry.strides.is_some() { self.rows() } else { self.rows() / (1 + bytes / STRETCH as i64) }.max(1);
        (0..self.rows())
            .step_by(step as usize)
            .try_for_each(|first| take(first, self.part(first, step.min(self.rows() - first))?))
    }

    /// On the CPU.
    pub fn values(&self) -> Result<Tensor> {
        self.in_place().map_or_else(
            || Ok(self.part(0, self.rows())?.f_contiguous()?),
            |it| it.to_tensor(&self.entry.shape, self.kind),
        )
    }

    fn part(&self, first: i64, count: i64) -> Result<Tensor> {
        let (mut shape, mut extent) = (self.entry.shape.clone(), self.entry.extent.clone());
        shape.first_mut().into_iter().for_each(|rows| *rows = count);
        let row = self.entry.strides.as_ref().map_or_else(|| shape.iter().skip(1).product(), |strides| strides[0]);
        extent.offset += (first * row) as u64 * self.stored.elt_size_in_bytes() as u64;
        let stored = match &self.entry.strides {
            Some(strides) => {
                let last: i64 = shape.iter().zip(strides).map(|(size, stride)| (size - 1) * stride).sum();
                Home::File(extent).to_tensor(&[last + 1], self.stored)?.f_as_strided(&shape, &strides[..], 0)?
            }
            None => Home::File(extent).to_tensor(&shape, self.stored)?,
        };
        let scaled = if let Some(scale) = &self.scale { scale.apply(stored, first)? } else { stored };
        Ok(scaled.f_to_kind(self.kind)?)
    }

    /// Gives a variable these values, within the budget.
    pub fn copy_into(&self, variable: &Tensor) -> Result<()> {
        let _no_grad = tch::no_grad_guard();
        self.each_part(|first, part| {
            let mut rows =
                if part.dim() == 0 { variable.shallow_clone() } else { variable.f_narrow(0, first, part.size()[0])? };
            Ok(rows.f_copy_(&part)?)
        })
    }
}
