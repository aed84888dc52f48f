//! One variable's values in a checkpoint.

use super::origin::{Origin, Scale};
use crate::error::Result;
use crate::sources::{BOUNCE, Entry, Memory};
use crate::torch::Facts;
use tch::{Device, Kind, Tensor};

/// A variable, and its values in the dtype that it is to have.
pub struct Filling {
    pub variable: Tensor,
    pub origin: Origin,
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
    /// `wanted` is the dtype for a floating-point weight. The error completes a sentence about the variable.
    pub fn new(variable: &Tensor, entry: &Entry, wanted: Option<Kind>, scale: Option<Scale>) -> Result<Self, String> {
        let mut origin = Origin::new(entry, None, scale)?;
        let stored = if origin.is_scaled() { Kind::Float } else { origin.kind };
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
        origin.kind = kind;
        Ok(Self { variable: variable.shallow_clone(), origin })
    }

    /// Whether its values are its storage's bytes, in their order.
    pub fn is_whole(&self) -> bool {
        covers(&self.variable) && self.variable.is_contiguous()
    }

    pub fn copy_in(&self) -> Result<()> {
        self.origin.copy_into(&self.variable)
    }

    /// Whether the variable now has these values.
    pub fn is_in_place(&self) -> Result<bool> {
        let found = self.variable.f_detach()?.f_to_device_(Device::Cpu, self.variable.f_kind()?, false, true)?;
        have_same_bits(&found, &self.origin.values()?)
    }

    /// Whether the file gives this variable the values that `whole` gives it, as another view of its storage.
    pub fn agrees_with(&self, whole: &Self) -> Result<bool> {
        let Some(facts) =
            Facts::of(&self.variable).filter(|_| self.variable.f_kind().ok() == whole.variable.f_kind().ok())
        else {
            return Ok(true);
        };
        let is_plain = self.variable.is_contiguous() && self.origin.kind == whole.origin.kind;
        let Some((home, whole_home)) = self.origin.in_place().zip(whole.origin.in_place()).filter(|_| is_plain) else {
            let view = whole.origin.values()?.f_as_strided(
                self.variable.size(),
                self.variable.stride(),
                facts.offset as i64,
            )?;
            return have_same_bits(&view, &self.origin.values()?);
        };
        let [own, other] = [self, whole].map(|it| (it.origin.entry.place(), &it.origin.entry.kind));
        if own == other && facts.offset == 0 {
            return Ok(true);
        }
        let size = self.origin.kind.elt_size_in_bytes();
        let (offset, len) = (facts.offset * size, self.variable.numel() * size);
        let (mut own, mut other) = (Memory::new(BOUNCE.min(len))?, Memory::new(BOUNCE.min(len))?);
        for start in (0..len).step_by(BOUNCE) {
            let [own, other] = [&mut own, &mut other].map(|buffer| &mut buffer.as_mut()[..BOUNCE.min(len - start)]);
            home.read(start, own)?;
            whole_home.read(offset + start, other)?;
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
