//! Copies, kernels and the host are ordered wherever they share memory.

use super::rig::{Rig, new_gpu, trained};
use crate::codec::{Layout, known_block};
use crate::engine::{Limit, View};
use crate::residency::Region;
use crate::sources::{Home, STRETCH};
use proptest::prelude::*;

const BLOCK: usize = 64 << 10;
const AMPLE: u64 = 1 << 30;
/// Large enough for packing to pay.
const LARGE: usize = 1 << 20;

#[test]
fn the_stand_in_notices_an_unordered_read() {
    let rig = Rig::new(&[BLOCK; 4], BLOCK, AMPLE, false);
    let mut address = 0;
    rig.operator(&[0], false, || address = rig.address(0));
    rig.use_stream(1);
    rig.trespass(address);
    assert!(rig.fault().starts_with("a kernel that reads is not ordered after"));
    rig.finish();
}

#[test]
fn a_slot_is_not_refilled_while_a_kernel_reads_it_and_the_host_never_waits() {
    let rig = Rig::new(&[BLOCK; 8], 2 * BLOCK, AMPLE, false);
    for _ in 0..20 {
        rig.passes(1);
        rig.assert_right();
    }
    let (waits, streamed) = (rig.host_waits(), rig.report().counters.streamed_bytes);
    rig.passes(100);
    assert_eq!(rig.host_waits(), waits);
    assert!(rig.report().counters.streamed_bytes >= streamed + 600 * BLOCK as u64);
    rig.assert_right();
    rig.finish();
}

#[test]
fn staging_smaller_than_a_weight_is_refilled_only_after_its_copy() {
    let len = 2 * STRETCH + 4098;
    let rig = Rig::new(&[len; 3], len + BLOCK, 0, false);
    rig.passes(2);
    rig.assert_right();
    assert!(rig.report().memory.host_bytes <= 2 * STRETCH as u64);
    rig.finish();
}

#[test]
fn the_ring_wraps_at_every_length_and_depth() {
    for (count, depth) in (1..=9).flat_map(|count| (1..=4).map(move |depth| (count, depth))) {
        let rig = Rig::new(&vec![BLOCK; count], depth * BLOCK, AMPLE, false);
        rig.passes(3);
        rig.assert_right();
        assert_eq!(rig.report().counters.streamed_bytes > 0, count > depth);
        rig.finish();
    }
}

#[test]
fn a_write_is_kept_in_host_memory_or_the_spill_file() {
    for host_budget in [AMPLE, 0] {
        let rig = Rig::new(&[BLOCK; 6], 2 * BLOCK, host_budget, false);
        for id in 0..6 {
            rig.operator(&[id], true, || {});
            rig.passes(2);
        }
        rig.assert_right();
        assert!(rig.report().counters.spilled_bytes >= 4 * BLOCK as u64);
        rig.finish();
    }
}

#[test]
fn a_write_leaves_the_mirror_of_a_checkpoint_alone_since_the_packer_may_be_reading_it() {
    const LEN: usize = 1 << 20;
    for is_partial in [false, true] {
        let rig = Rig::new(&[LEN; 4], LEN, AMPLE, false);
        rig.passes(2);
        let (mirror, mut bytes) = (rig.engine.home(rig.ids[2]).unwrap().unwrap(), vec![0; LEN]);
        assert!(matches!(mirror, Home::Memory(_)));
        if is_partial {
            rig.part(2, (0..4096).into(), true)
        } else {
            rig.operator(&[2], true, || {})
        }
        mirror.read(0, &mut bytes).unwrap();
        assert!(bytes == trained(2, LEN));
        rig.passes(1);
        rig.finish();
    }
}

#[test]
fn a_weight_that_is_only_read_in_small_parts_gets_a_mirror() {
    let rig = Rig::new(&[1 << 20; 4], 1 << 20, AMPLE, false);
    (0..8).for_each(|step| rig.part(2 + step % 2, (step * 512..step * 512 + 1024).into(), false));
    assert!(matches!(rig.engine.home(rig.ids[3]).unwrap(), Some(Home::Memory(_))));
    rig.finish();
}

#[test]
fn rows_of_a_cache_move_alone_in_both_directions_and_whole_uses_see_them() {
    for host_budget in [AMPLE, 0] {
        let rig = Rig::new(&[LARGE; 4], LARGE, host_budget, false);
        let rows = |first: usize, count: usize| {
            let hull = first * 256..(first + count) * 256 + 3 * LARGE / 4;
            Region::of_view(hull, &mut [(4, LARGE / 4), (count * 256, 1)])
        };
        let steps = |rows_so_far: std::ops::Range<usize>| {
            for (row, id) in rows_so_far.flat_map(|row| (0..4).map(move |id| (row, id))) {
                rig.use_stream(row);
                rig.part(id, rows(row, 1), true);
                rig.part(id, rows(0, row + 1), false);
            }
            rig.report().counters
        };
        let (before, after) = (steps(0..2), steps(2..20));
        assert!(after.streamed_bytes - before.streamed_bytes <= 18 * 4 * 4 * (4096 + 20 * 256));
        assert_eq!(after.spilled_bytes - before.spilled_bytes, 18 * 4 * 4 * 256);
        rig.passes(2);
        rig.assert_right();
        rig.finish();
    }
}

#[test]
fn pieces_stream_and_a_weight_without_room_is_used_in_host_memory() {
    let rig = Rig::new(&[8 * LARGE, 8 * LARGE], LARGE, AMPLE, false);
    (0..40).for_each(|step| {
        rig.part(step % 2, (step * 7 % 32 * LARGE / 4..(step * 7 % 32 + 1) * LARGE / 4).into(), false)
    });
    assert!(rig.report().counters.streamed_bytes <= 12 * LARGE as u64);
    rig.read(0);
    rig.operator(&[1], true, || {});
    rig.part(1, (LARGE..LARGE + 4096).into(), false);
    rig.assert_right();
    assert!(rig.report().notes[0].contains("in place"));
    rig.finish();
}

#[test]
fn refused_page_locking_falls_back_and_says_so() {
    let rig = Rig::new(&[BLOCK; 6], 2 * BLOCK, AMPLE, false);
    rig.limit_locks(1);
    rig.passes(4);
    rig.assert_right();
    assert!(rig.report().notes[0].contains("failed to page-lock host memory"));
    rig.finish();
}

#[test]
fn weights_leave_with_copies_under_way() {
    let rig = Rig::new(&[BLOCK; 8], 4 * BLOCK, AMPLE, false);
    rig.passes(3);
    rig.engine.controller.set_budget(Limit::Bytes(BLOCK as u64)).unwrap();
    rig.passes(3);
    rig.engine.controller.set_budget(Limit::Bytes(AMPLE)).unwrap();
    rig.read(0);
    rig.finish();
}

#[test]
fn the_budget_holds_in_the_bytes_that_a_caching_allocator_reserves() {
    // One by one, three weights of 7 MiB would take 40, and one of 10.1 would take 12.
    let sizes = [7 * LARGE, 7 * LARGE, 10 * LARGE + 100_000, 7 * LARGE, 3 * LARGE / 2, BLOCK].repeat(8);
    let rig = Rig::new(&sizes, 220 * LARGE, AMPLE, false);
    for budget in [220, 90, 150].map(|mebibytes| (mebibytes * LARGE) as u64) {
        rig.engine.controller.set_budget(Limit::Bytes(budget)).unwrap();
        assert!(rig.reserved_bytes() <= budget);
        rig.passes(1);
        rig.assert_right();
        let reserved = rig.reserved_bytes();
        assert!(reserved <= budget && reserved > budget - 40 * LARGE as u64, "{reserved} of {budget}");
    }
    rig.finish();
}

/// Each weight is read on one stream, then on the other, and then on both at once.
fn on_two_streams(rig: &Rig, count: usize) {
    for step in 0..3 * count {
        for stream in [step, step + 1] {
            rig.use_stream(stream);
            rig.read(step % count);
        }
    }
    for step in 0..3 * count {
        rig.use_stream(step / 2);
        rig.operator(&[step % count], false, || {
            rig.use_stream(step / 2 + 1);
            rig.read(step % count);
        });
    }
    for step in 0..3 * count {
        rig.use_stream(step);
        rig.read(step % count);
    }
    rig.assert_right();
}

#[test]
fn two_streams_share_the_ring() {
    let rig = Rig::new(&[BLOCK; 6], 2 * BLOCK, AMPLE, false);
    on_two_streams(&rig, 6);
    rig.finish();
}

#[test]
fn two_streams_share_the_scratch_of_packed_weights() {
    let rig = Rig::new(&[LARGE; 12], 7 * LARGE, AMPLE, true);
    rig.pack();
    on_two_streams(&rig, 12);
    rig.operator(&[3], true, || {});
    rig.passes(2);
    rig.assert_right();
    rig.finish();
}

#[test]
fn the_kernel_run_on_the_host_restores_what_the_cpu_packed() {
    let (cuda, _streams) = new_gpu(0);
    for layout in [Layout::Brain, Layout::Half, Layout::Single, Layout::Widened] {
        let every_pattern = (0..=u16::MAX).flat_map(|bits| {
            let low = if layout == Layout::Single { bits.rotate_left(5) } else { 0 };
            [low, bits].map(u16::to_le_bytes).concat().split_off(4 - layout.element_bytes())
        });
        let known = known_block(layout);
        cuda.time_unpacking(layout, &every_pattern.collect::<Vec<_>>(), 1).unwrap();
        for elements in [1, 7, 8, 255, 1023, 1024, 1025, 8191, 8193] {
            cuda.time_unpacking(layout, &known[known.len() - elements * layout.element_bytes()..], 1).unwrap();
        }
    }
}

proptest! {
    #![proptest_config(crate::seeded(100))]

    #[test]
    fn any_order_of_reads_writes_and_budgets_is_right(
        sizes in prop::collection::vec((1..6000_usize).prop_map(|len| 2 * len), 1..12),
        steps in prop::collection::vec((0..20_u8, any::<usize>(), any::<usize>()), 1..120),
        room in 0..40_000_usize,
        has_mirrors: bool,
    ) {
        let least = 2 * sizes.iter().max().unwrap().next_multiple_of(512);
        let rig = Rig::new(&sizes, least + room, if has_mirrors { AMPLE } else { 0 }, false);
        // A user who writes on one stream and reads on another orders the two, so a weight keeps to its stream here.
        for (action, first, second) in steps {
            let [id, other] = [first % sizes.len(), second % sizes.len()];
            rig.use_stream(id);
            match action {
                0 => rig.engine.controller.set_budget(Limit::Bytes((least + second % 40_000) as u64)).unwrap(),
                1 => rig.assert_right(),
                2 | 3 => rig.operator(&[id], true, || {}),
                4 => drop(rig.engine.enter_block("hint", &[id, other].map(|at| View { weight: rig.ids[at], start: None }), &[])),
                5..9 if id != other && id % 2 == other % 2 => rig.operator(&[id, other], action == 5, || {}),
                _ => rig.read(id),
            }
        }
        rig.assert_right();
        rig.finish();
    }
}
