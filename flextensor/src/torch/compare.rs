//! `equal` on tensors whose first bytes differ. TorchScript compares each pair of a module's constants, which would
//! otherwise read every weight once for each other of its shape.

use super::call::Call;
use super::storage::{Facts, Tag};
use crate::error::Result;
use tch::{Kind, Tensor};

/// The bytes that are compared first.
pub type Start = [u8; 128];

/// Answers `false` if the starts of the two tensors differ. `start_of` gives a contiguous tensor's, if it can.
pub fn answer(call: &mut Call, mut start_of: impl FnMut(&Tensor, Facts) -> Result<Option<Start>>) -> Result<bool> {
    let Some((a, b)) = call.argument(0).zip(call.argument(1)) else { return Ok(false) };
    let is_alike = a.f_kind().is_ok_and(|kind| kind != Kind::Bool && b.f_kind().ok() == Some(kind));
    let mut start = |tensor: &Tensor| {
        let is_plain = |facts: &Facts| {
            (tensor.numel() * facts.item_bytes > size_of::<Start>() && tensor.is_contiguous())
                && [tensor.f_is_conj(), tensor.f_is_neg()].iter().all(|is| matches!(is, Ok(false)))
        };
        Facts::of(tensor).filter(is_plain).map_or(Ok(None), |facts| start_of(tensor, facts))
    };
    let starts = if is_alike && a.device() == b.device() { start(&a)?.zip(start(&b)?) } else { None };
    // Zero equals its negative, which differs only in the top bit of a byte.
    let differ = starts.is_some_and(|(a, b)| a.iter().zip(b).any(|(a, b)| (a ^ b) & 0x7f != 0));
    differ.then(|| call.answer_false());
    Ok(differ)
}

/// The start of a tensor: from its keeper if that is the cheaper way, and else through a view.
pub fn start_of(tensor: &Tensor, facts: Facts) -> Result<Option<Start>> {
    let kept = Tag::with(tensor, |tag| tag.keeper.start(tag.id, facts.offset * facts.item_bytes));
    if let Some(start) = kept.transpose()?.flatten() {
        return Ok(Some(start));
    }
    let (mut start, count) = ([0; _], size_of::<Start>() / facts.item_bytes);
    let view = tensor.f_detach()?.f_view(-1)?.f_narrow(0, 0, count as i64)?;
    view.f_to_device_(tch::Device::Cpu, view.f_kind()?, false, true)?.f_copy_data_u8(&mut start, count)?;
    Ok(Some(start))
}
