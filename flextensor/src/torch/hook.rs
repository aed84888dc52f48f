//! The operator hook: has an operator's weights brought to the device before it runs, and lets them go after.

use super::call::Call;
use super::rule::{Class, Rule};
use super::storage::{Facts, Keeper, Rows, Use};
use super::{autocast, deferred, ffi};
use crate::error::Result;
use smallvec::SmallVec;
use std::ffi::c_void;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use tch::{Kind, Tensor};

/// The managed storages of one call that share a keeper. Their tags keep it alive.
struct Group {
    keeper: *const dyn Keeper,
    uses: SmallVec<Use, 4>,
}

impl Group {
    fn keeper(&self) -> &dyn Keeper {
        // SAFETY: each use owns a storage, whose tag owns the keeper.
        unsafe { &*self.keeper }
    }
}

#[unsafe(no_mangle)]
extern "C" fn flextensor_operator(call: *mut ffi::Call, schema: *const c_void) {
    // SAFETY: the glue waits on this call until the function returns.
    let mut call = unsafe { Call::new(call) };
    match catch_unwind(AssertUnwindSafe(|| answer(&mut call, schema as usize))) {
        Ok(Ok(())) => {}
        Ok(Err(error)) => call.fail(&format!("flextensor: {}", error.in_full())),
        Err(_) => call.fail("flextensor: the runtime panicked while moving this operator's weights"),
    }
}

fn answer(call: &mut Call, schema: usize) -> Result<()> {
    let rule = Rule::of(call, schema);
    if deferred::is_on() && deferred::answer(call, &rule)? {
        return Ok(());
    }
    if rule.class == Class::PassesThrough {
        call.run(true);
        return Ok(());
    }

    let _eager = deferred::suspend();
    let writes = rule.writes(call);
    let mut groups = SmallVec::<Group, 1>::new();
    let (mut lookup, mut cast) = (SmallVec::<Tensor, 2>::new(), None);
    call.arguments(|operand| {
        if rule.class == Class::Lookup && operand.tag.is_some() == (operand.index == 0) {
            lookup.push(operand.tensor.shallow_clone());
        }
        let Some(tag) = operand.tag else { return };
        if rule.class == Class::Converts && autocast::is_casting() && !tag.keeper.runs_operators() {
            cast = Some(operand.tensor.shallow_clone());
        }
        let keeper: *const dyn Keeper = &raw const *tag.keeper;
        // Sorted, so that two threads never take two keepers in opposite orders.
        let rank = |keeper: &dyn Keeper| (!keeper.runs_operators(), std::ptr::from_ref(keeper).addr());
        let at = groups.binary_search_by_key(&rank(&*tag.keeper), |group| rank(group.keeper())).unwrap_or_else(|at| {
            groups.insert(at, Group { keeper, uses: SmallVec::new() });
            at
        });
        let uses = &mut groups[at].uses;
        let writes = writes(operand.index);
        let trains = writes && operand.tensor.requires_grad();
        match uses.iter_mut().find(|known| known.id == tag.id) {
            Some(known) => (known.writes, known.trains) = (known.writes || writes, known.trains || trains),
            None => uses.push(Use { id: tag.id, writes, trains, storage: operand.storage() }),
        }
    });
    if let Some(gpu) = groups.iter().find_map(|group| group.keeper().gpu()) {
        call.move_to_gpu(rule.movable, gpu)?;
    }
    let has_run = match &lookup[..] {
        [table, indices] if table.dim() == 2 && table.is_contiguous() => {
            run_holding(call, &groups, Some(&|| rows(table, indices)))
        }
        _ => run_holding(call, &groups, None),
    }?;
    let mut outcome = Ok(());
    if let Some(weight) = cast.filter(|_| has_run) {
        call.results(|result| outcome = autocast::manage_cast(&weight, result.tensor));
    }
    outcome
}

/// Says whether the operator succeeded.
fn run_holding(call: &mut Call, groups: &[Group], rows: Option<Rows>) -> Result<bool> {
    let Some((group, others)) = groups.split_first() else {
        // Autocast's casts come to the hook in their turn.
        return Ok(if call.casts() { autocast::casting(true, || call.run(true)) } else { call.run(false) });
    };
    group.keeper().acquire(&group.uses, rows)?;
    let result = run_holding(call, others, None);
    group.keeper().release(&group.uses);
    result
}

/// The bytes of `table`'s storage that a lookup reads. Indices out of range are the operator's to refuse.
fn rows(table: &Tensor, indices: &Tensor) -> Result<Vec<Range<usize>>> {
    let (count, width) = table.size2()?;
    let mut indices = Vec::<i64>::try_from(indices.f_to_kind(Kind::Int64)?.f_reshape([-1])?)?;
    indices.retain(|index| (0..count).contains(index));
    indices.sort_unstable();
    let Some(facts) = Facts::of(table) else { return Ok(Vec::new()) };
    let start = |row: i64| (facts.offset + (row * width) as usize) * facts.item_bytes;
    Ok(indices.chunk_by(|a, b| b - a <= 1).map(|run| start(run[0])..start(run[run.len() - 1] + 1)).collect())
}
