//! A lookup whose table is not on the device. Its result is only a copy of some rows, so they are read straight into it.

use super::call::Call;
use super::keeper::Rows;
use super::rule::{Class, Rule};
use super::storage::{Facts, Tag};
use crate::error::{Error, Result};
use tch::{Device, Kind, Tensor};

/// `false` leaves the call to the kernel.
pub fn answer(call: &mut Call, rule: &Rule) -> Result<bool> {
    let indices = call.argument(if rule.class == Class::Selects { 2 } else { 1 });
    let Some((table, indices)) = call.argument(0).zip(indices) else { return Ok(false) };
    let Some(facts) = Facts::of(&table).filter(|it| it.is_managed && table.device() == Device::Cpu) else {
        return Ok(false);
    };
    let mut output = None;
    let mut rows = || {
        let Some(shape) = shape_of_result(&table, &indices, rule.class)? else { return Ok(None) };
        let (count, stride) = (table.size()[0], table.stride()[0]);
        let indices = indices.f_to_device_(Device::Cpu, Kind::Int64, false, true)?.f_reshape(-1)?;
        let (indices, least) = (Vec::<i64>::try_from(indices)?, if rule.class == Class::Indexes { -count } else { 0 });
        if let Some(index) = indices.iter().find(|index| !(least..count).contains(index)) {
            return Err(Error::Argument(format!("index out of range in self: the table has no row {index}")));
        }
        let start = |row: i64| (facts.offset + (row.rem_euclid(count) * stride) as usize) * facts.item_bytes;
        let mut starts: Vec<_> = indices.into_iter().map(start).zip(0..).collect();
        starts.sort_unstable();
        let output = output.insert(Tensor::f_empty(shape, (table.f_kind()?, Device::Cpu))?).data_ptr() as usize;
        Ok(Some(Rows { row_bytes: table.numel() / count as usize * facts.item_bytes, starts, output }))
    };
    let is_gathered = Tag::with(&table, |tag| tag.keeper.gather(tag.id, &mut rows)).transpose()? == Some(true);
    if is_gathered {
        call.answer_with(output.as_ref());
    }
    Ok(is_gathered)
}

/// `None` unless the kernel would copy whole runs of bytes into a contiguous result.
fn shape_of_result(table: &Tensor, indices: &Tensor, class: Class) -> Result<Option<Vec<i64>>> {
    let are_indices = matches!(indices.f_kind(), Ok(Kind::Int | Kind::Int64)) && indices.device() == Device::Cpu;
    let is_taken = match class {
        Class::Embeds => table.dim() == 2,
        Class::Selects => table.dim() > 0 && indices.dim() == 1,
        _ => table.dim() > 0 && is_row_major(indices, 0) && is_row_major(table, 1),
    };
    let has_plain_rows = || -> Result<bool> {
        let is_plain = table.numel() > 0 && table.f_kind().is_ok() && !table.f_is_conj()? && !table.f_is_neg()?;
        Ok(is_plain && table.f_select(0, 0)?.is_contiguous())
    };
    Ok((are_indices && is_taken && has_plain_rows()?).then(|| [&indices.size(), &table.size()[1..]].concat()))
}

/// Whether the dimensions from `first` on have the strides of a new tensor. `index` orders its result by them, even by those
/// of size one, and the next kernel chooses its way by that.
fn is_row_major(tensor: &Tensor, first: usize) -> bool {
    let mut dimensions = tensor.size().into_iter().zip(tensor.stride()).skip(first).rev();
    dimensions.try_fold(1, |inner, (size, stride)| (stride == inner).then_some(inner * size.max(1))).is_some()
}
