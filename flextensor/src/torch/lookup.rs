//! An embedding whose table is not on the device. Its result is only a copy of some rows, so they are read straight into it.

use super::call::Call;
use super::keeper::Rows;
use super::storage::{Facts, Tag};
use crate::error::{Error, Result};
use tch::{Device, Kind, Tensor};

/// `false` leaves the call to the kernel.
pub fn answer(call: &mut Call) -> Result<bool> {
    let Some((table, indices)) = call.argument(0).zip(call.argument(1)) else { return Ok(false) };
    let (Ok((count, width)), Some(facts), Ok(kind)) = (table.size2(), Facts::of(&table), table.f_kind()) else {
        return Ok(false);
    };
    let strides = table.stride();
    let are_indices = matches!(indices.f_kind(), Ok(Kind::Int | Kind::Int64)) && indices.device() == Device::Cpu;
    if !are_indices || (strides[1] != 1 && width > 1) || table.device() != Device::Cpu {
        return Ok(false);
    }
    let mut output = None;
    let mut rows = || {
        let shape = [indices.size(), vec![width]].concat();
        let indices =
            Vec::<i64>::try_from(indices.f_to_device_(Device::Cpu, Kind::Int64, false, true)?.f_reshape(-1)?)?;
        if let Some(index) = indices.iter().find(|index| !(0..count).contains(index)) {
            return Err(Error::Argument(format!("index out of range in self: the table has no row {index}")));
        }
        let start = |row: i64| (facts.offset + (row * strides[0]) as usize) * facts.item_bytes;
        let mut starts: Vec<_> = indices.into_iter().map(start).zip(0..).collect();
        starts.sort_unstable();
        let output = output.insert(Tensor::f_empty(shape, (kind, Device::Cpu))?).data_ptr() as usize;
        Ok(Rows { row_bytes: width as usize * facts.item_bytes, starts, output })
    };
    let is_gathered = Tag::with(&table, |tag| tag.keeper.gather(tag.id, &mut rows)).transpose()? == Some(true);
    if is_gathered {
        call.answer_with(output.as_ref());
    }
    Ok(is_gathered)
}
