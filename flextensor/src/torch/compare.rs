//! `equal` on tensors whose first elements differ. TorchScript compares each pair of a module's constants, which would
//! otherwise read every weight once for each other of its shape.

use super::call::Call;
use crate::error::Result;
use tch::Tensor;

/// How many elements are compared first.
pub const START: i64 = 64;

/// Answers `false` if the starts of the two tensors differ. `start_of` gives a contiguous tensor's, if it can.
pub fn answer(call: &mut Call, mut start_of: impl FnMut(&Tensor) -> Result<Option<Tensor>>) -> Result<bool> {
    let Some((a, b)) = call.argument(0).zip(call.argument(1)) else { return Ok(false) };
    let is_plain =
        |it: &Tensor| it.is_contiguous() && it.f_is_conj().is_ok_and(|is| !is) && it.f_is_neg().is_ok_and(|is| !is);
    let is_alike = a.f_kind().is_ok_and(|kind| b.f_kind().ok() == Some(kind)) && a.device() == b.device();
    let are_dense = [&a, &b].iter().all(|it| super::Facts::of(it).is_some() && is_plain(it));
    if !(are_dense && is_alike && a.numel().min(b.numel()) as i64 > START) {
        return Ok(false);
    }
    let differ = start_of(&a)?.zip(start_of(&b)?).map(|(a, b)| a.f_equal(&b)).transpose()? == Some(false);
    differ.then(|| call.answer_false());
    Ok(differ)
}

/// The start of a tensor, as a view.
pub fn view_of_start(tensor: &Tensor) -> Result<Option<Tensor>> {
    Ok(Some(tensor.f_detach()?.f_view(-1)?.f_narrow(0, 0, START)?))
}
