//! One variable's values in a checkpoint.

use crate::error::Result;
use crate::sources::{BOUNCE, Conversion, Entry, Extent, Home, Memory};
use crate::torch::Facts;
use tch::{Device, Kind, Tensor};

/// A variable, and the bytes of its values in the dtype that it is to have.
pub struct Filling {
    pub variable: Tensor,
    pub kind: Kind,
    pub extent: Extent,
}

/// Whether a tensor's elements are all of its storage.
pub fn covers(tensor: &Tensor) -> bool {
    let has_repeats = tensor.size().iter().zip(tensor.stride()).any(|(size, stride)| *size > 1 && stride == 0);
    Facts::of(tensor).is_some_and(|facts| tensor.numel() * facts.item_bytes == facts.storage_bytes && !has_repeats)
}

pub fn is_float(kind: Kind) -> bool {
    use Kind::*;
    matches!(kind, Half | BFloat16 | Float | Double | Float8e5m2 | Float8e4m3fn | Float8e5m2fnuz | Float8e4m3fnuz)
}

impl Filling {
    /// `wanted` is the dtype for all floating-point weights. The error completes a sentence about the variable.
    pub fn new(variable: &Tensor, entry: &Entry, wanted: Option<Kind>) -> Result<Self, String> {
        let stored = entry.kind.map_err(|dtype| format!("has the dtype {dtype}, which tch does not support"))?;
        if variable.size() != entry.shape {
            return Err(format!("has the shape {:?}, but the model needs {:?}", entry.shape, variable.size()));
        }
        let declared = variable.f_kind().map_err(|_| "has a dtype in the model that tch cannot name")?;
        let kind = match wanted {
            Some(wanted) if is_float(stored) && is_float(declared) => wanted,
            _ if declared == Kind::Float => stored,
            _ => declared,
        };
        if variable.requires_grad() && !is_float(kind) && kind != Kind::ComplexFloat {
            return Err(format!("is {kind:?}, which cannot have gradients; make it with `zeros_no_train`"));
        }
        let conversion = (kind != stored).then_some(Conversion { from: stored, to: kind });
        Ok(Self { variable: variable.shallow_clone(), kind, extent: Extent { conversion, ..entry.extent.clone() } })
    }

    /// Whether the file holds its storage's bytes as they are.
    pub fn is_whole(&self) -> bool {
        covers(&self.variable) && self.variable.is_contiguous()
    }

    pub fn home(&self) -> Home {
        Home::File(self.extent.clone())
    }

    /// On the CPU.
    pub fn values(&self) -> Result<Tensor> {
        self.home().to_tensor(&self.variable.size(), self.kind)
    }

    pub fn copy_in(&self) -> Result<()> {
        let values = self.values()?;
        Ok(tch::no_grad(|| self.variable.shallow_clone().f_copy_(&values))?)
    }

    /// Whether the variable now has these values.
    pub fn is_in_place(&self) -> Result<bool> {
        let found = self.variable.f_detach()?.f_to_device_(Device::Cpu, self.variable.f_kind()?, false, true)?;
        have_same_bits(&found, &self.values()?)
    }

    /// Whether the file gives this variable the values that `whole` gives it, as another view of its storage.
    pub fn agrees_with(&self, whole: &Self) -> Result<bool> {
        let Some(facts) =
            Facts::of(&self.variable).filter(|_| self.variable.f_kind().ok() == whole.variable.f_kind().ok())
        else {
            return Ok(true);
        };
        if !self.variable.is_contiguous() || self.kind != whole.kind {
            let view =
                whole.values()?.f_as_strided(self.variable.size(), self.variable.stride(), facts.offset as i64)?;
            return have_same_bits(&view, &self.values()?);
        }
        let size = self.kind.elt_size_in_bytes();
        let (offset, len) = (facts.offset * size, self.variable.numel() * size);
        let (mut own, mut other) = (Memory::new(BOUNCE.min(len))?, Memory::new(BOUNCE.min(len))?);
        for start in (0..len).step_by(BOUNCE) {
            let [own, other] = [&mut own, &mut other].map(|buffer| &mut buffer.as_mut()[..BOUNCE.min(len - start)]);
            self.home().read(start, own)?;
            whole.home().read(offset + start, other)?;
            if own != other {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// `values` is converted to the dtype of `found` first.
fn have_same_bits(found: &Tensor, values: &Tensor) -> Result<bool> {
    let bytes =
        |tensor: &Tensor| tensor.f_to_kind(found.f_kind()?)?.f_contiguous()?.f_view([-1])?.f_view_dtype(Kind::Uint8);
    Ok(bytes(found)?.f_equal(&bytes(values)?)?)
}
