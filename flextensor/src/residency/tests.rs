//! The pool by itself: events in, commands out.

use super::*;
use proptest::prelude::*;
use slotmap::SlotMap;
use std::collections::HashMap;

const STREAMED: Choice = Choice { resident: false, packed: false };
const RESIDENT: Choice = Choice { resident: true, packed: false };

fn size(bytes: usize) -> Size {
    Size { moved: bytes as u64, kept: bytes as u64, slot: bytes as u64 }
}

struct Rig {
    pool: BufferPool,
    ids: Vec<RangeId>,
}

impl Rig {
    fn new(ring: usize, sizes: &[usize]) -> Self {
        let (mut pool, mut keys) = (BufferPool::new(Some(60)), SlotMap::with_key());
        pool.resize_ring(ring);
        let ids = sizes.iter().map(|&bytes| keys.insert_with_key(|id| pool.add(id, size(bytes), false))).collect();
        Self { pool, ids }
    }

    /// Finishes the queued commands, and describes them.
    fn run(&mut self) -> String {
        let commands = self.pool.take_commands();
        let describe = |command: Command| {
            self.pool.finish(&command, true);
            let at = self.ids.iter().position(|id| *id == command.id()).unwrap();
            match command {
                Command::Fetch { slot: None, .. } => format!("load {at}"),
                Command::Fetch { slot: Some(slot), urgency, .. } => format!("{urgency:?} {at} at {}", slot.start),
                Command::FetchPart { free, .. } => format!("part {at} {free:?}"),
                Command::Spill { bytes, .. } => {
                    format!("spill {at}{}", bytes.map_or(String::new(), |it| format!(" {:?}", it.hull())))
                }
                Command::Evict { is_unused, .. } => format!("{} {at}", if is_unused { "waste" } else { "evict" }),
            }
        };
        commands.into_iter().map(describe).collect::<Vec<_>>().join(", ")
    }

    fn pin(&mut self, ats: &[usize]) -> Pinning {
        self.pool.pin(ats.iter().map(|&at| self.ids[at]))
    }

    fn operator(&mut self, at: usize) -> String {
        assert_eq!(self.pin(&[at]), Pinning::Pinned);
        let commands = self.run();
        self.pool.unpin(self.ids[at]);
        commands
    }

    /// Prefetches for these uses. Those in `chosen` have been chosen, and those in `late` follow a choice.
    fn fill_with(&mut self, window: &mut Window, order: &[usize], chosen: &[usize], late: &[usize]) -> String {
        let expected = |&at: &usize| Expected {
            id: self.ids.get(at).copied(),
            is_chosen: chosen.contains(&at),
            follows_choice: late.contains(&at),
        };
        window.fill(&mut self.pool, |ahead| order.get(ahead).map(expected));
        self.run()
    }

    fn fill(&mut self, window: &mut Window, order: &[usize]) -> String {
        self.fill_with(window, order, &[], &[])
    }
}

#[test]
fn a_slot_stays_until_its_bytes_are_needed_and_the_ring_wraps() {
    let mut rig = Rig::new(25, &[10, 10, 10, 5]);
    let commands = [0, 1, 0, 3, 2, 1].map(|at| rig.operator(at));
    assert_eq!(commands, ["Demand 0 at 0", "Demand 1 at 10", "", "Demand 3 at 20", "evict 0, Demand 2 at 0", ""]);
    assert!(rig.pool.is_present(rig.ids[1]) && !rig.pool.is_present(rig.ids[0]) && rig.pool.ring_bytes() == 25);
}

#[test]
fn an_operator_pins_all_of_its_ranges_or_none() {
    let mut rig = Rig::new(20, &[10, 10, 10]);
    assert_eq!((rig.pin(&[0, 1, 2]), rig.run()), (Pinning::NoRoom, String::new()));
    assert_eq!(rig.pin(&[0]), Pinning::Pinned);
    assert!(!rig.pool.is_settled(rig.ids[0]) && rig.pool.has_commands());
    assert_eq!((rig.pin(&[1, 2]), rig.run()), (Pinning::Blocked, "Demand 0 at 0, Demand 1 at 10".into()));
    assert_eq!((rig.pin(&[1, 2]), rig.run()), (Pinning::Blocked, String::new()));
    assert!(rig.pool.is_settled(rig.ids[0]) && !rig.pool.has_commands() && !rig.pool.evict(rig.ids[0]));
    rig.pool.unpin(rig.ids[0]);
    assert_eq!((rig.pin(&[1, 2]), rig.run()), (Pinning::Pinned, "evict 0, Demand 2 at 0".into()));
}

#[test]
fn ranges_that_lie_in_each_others_way_are_fetched_again() {
    let mut rig = Rig::new(20, &[5, 10, 10]);
    (0..2).for_each(|at| _ = rig.operator(at));
    assert_eq!((rig.pin(&[1, 2]), rig.run()), (Pinning::Blocked, "evict 1, evict 0".into()));
    assert_eq!((rig.pin(&[1, 2]), rig.run()), (Pinning::Pinned, "Demand 1 at 0, Demand 2 at 10".into()));
}

#[test]
fn a_dirty_range_leaves_only_after_a_spill_that_succeeds() {
    let mut rig = Rig::new(10, &[10, 10]);
    rig.operator(0);
    rig.pool.spill(rig.ids[0], None);
    rig.pool.spill(rig.ids[0], Some((2..4).into()));
    assert_eq!(rig.run(), "spill 0 2..4");
    rig.pool.mark_dirty(rig.ids[0]);
    assert_eq!(rig.pin(&[1]), Pinning::Blocked);
    rig.pool.take_commands().iter().for_each(|spill| rig.pool.finish(spill, false));
    assert_eq!((rig.pool.evict(rig.ids[0]), rig.run()), (false, "spill 0".into()));
    assert_eq!(rig.operator(1), "evict 0, Demand 1 at 0");
}

#[test]
fn a_window_fetches_as_far_as_the_ring_has_room_and_goes_on_when_a_slot_comes_free() {
    let (mut rig, window) = (Rig::new(20, &[10; 4]), &mut Window::default());
    assert_eq!(rig.fill(window, &[0, 9, 1, 2, 3]), "Later 0 at 0, Later 1 at 10");
    window.advance(&mut rig.pool);
    rig.pin(&[0]);
    assert_eq!(rig.fill(window, &[9, 1, 2, 3]), "");
    rig.pool.unpin(rig.ids[0]);
    assert_eq!(rig.fill(window, &[9, 1, 2, 3]), "evict 0, Later 2 at 0");
    // A wrong guess costs one slot, and the window starts afresh.
    assert_eq!(rig.operator(3), "waste 1, Demand 3 at 10");
    assert_eq!(rig.fill(window, &[1, 2]), "waste 2, Later 1 at 0, evict 3, Later 2 at 10");
}

#[test]
fn nothing_is_fetched_from_a_home_until_the_extract_that_writes_it_has_been_stored() {
    for slot in [Some(10), None] {
        let (mut rig, window) = (Rig::new(100, &[70, 1, 1]), &mut Window::default());
        rig.pool.add_extract(rig.ids[1], rig.ids[0], slot, true);
        rig.pool.add_extract(rig.ids[2], rig.ids[0], Some(10), false);
        assert!(rig.pin(&[1]) == Pinning::Pinned && rig.run() == slot.map_or("load 1", |_| "Demand 1 at 0"));
        assert!(rig.pool.has_writer(rig.ids[0]) && rig.pool.is_pinned(rig.ids[1]) && rig.pool.is_away(rig.ids[0]));
        assert_eq!(
            ([0, 2].map(|at| rig.pin(&[at])), rig.fill(window, &[0])),
            ([Pinning::Blocked, Pinning::Blocked], String::new())
        );
        rig.pool.mark_dirty(rig.ids[1]);
        rig.pool.unpin(rig.ids[1]);
        assert_eq!(
            (rig.fill(window, &[0]), rig.pin(&[2]), rig.run()),
            (String::new(), Pinning::Blocked, "spill 1".into())
        );
        assert!(!rig.pool.is_pinned(rig.ids[1]) && !rig.pool.is_away(rig.ids[1]) && rig.pool.evict(rig.ids[1]));
        assert_eq!(rig.fill(window, &[0]), "evict 1, Later 0 at 0");
        assert!(!rig.pool.has_writer(rig.ids[0]) && rig.pool.resident_bytes() == 0);
    }
}

#[test]
fn a_window_that_follows_keeps_what_another_has_fetched_and_fetches_nothing() {
    let (mut rig, [first, second]) = (Rig::new(20, &[10; 3]), &mut <[Window; 2]>::default());
    rig.fill(first, &[0, 1]);
    second.follow(&mut rig.pool, |ahead| Some(Expected { id: Some(*rig.ids.get(ahead)?), ..Expected::default() }));
    first.reset(&mut rig.pool);
    assert_eq!(rig.fill(first, &[2]), "");
    second.advance(&mut rig.pool);
    assert_eq!(rig.fill(first, &[2]), "waste 0, Later 2 at 0");
}

#[test]
fn a_window_looks_only_so_far_ahead() {
    let mut rig = Rig::new(1000, &[1; 600]);
    assert_eq!(rig.fill(&mut Window::default(), &Vec::from_iter(0..600)).matches("Later").count(), 512);
}

#[test]
fn a_window_leaves_room_for_a_choice_and_a_choice_spares_what_was_fetched_for_later() {
    let (mut rig, window) = (Rig::new(30, &[10; 6]), &mut Window::default());
    window.note_choice(&rig.pool, &rig.ids[4..5]);
    assert_eq!(rig.fill_with(window, &[0, 1, 2, 3], &[], &[0]), "Later 0 at 0, Later 1 at 10");
    assert_eq!(rig.operator(4), "Demand 4 at 20");
    window.reset(&mut rig.pool);
    assert_eq!(rig.fill_with(window, &[5], &[5], &[]), "evict 4, Next 5 at 20");
    window.reset(&mut rig.pool);
    window.note_choice(&rig.pool, &rig.ids[2..6]);
    assert_eq!(rig.fill_with(window, &[2, 3], &[], &[3]), "waste 0, Later 2 at 0");
}

#[test]
fn a_range_that_fits_beside_no_other_is_fetched_in_parts_from_either_end() {
    for (sizes, parts, whole) in [
        (&[60, 70, 10][..], &["part 1 60..100"][..], "evict 0, Later 1 at 30"),
        (
            &[30, 30, 30, 80, 10],
            &["", "evict 0, part 3 0..30", "evict 1, part 3 0..60"],
            "evict 2, Later 3 at 0, Next 4 at 80",
        ),
    ] {
        let (mut rig, window, order) = (Rig::new(100, sizes), &mut Window::default(), Vec::from_iter(0..sizes.len()));
        for (at, part) in parts.iter().enumerate() {
            assert!(
                rig.fill(window, &order[at..]).ends_with(part) && rig.fill(window, &order[at..]).is_empty(),
                "{part}"
            );
            window.advance(&mut rig.pool);
            rig.operator(at);
        }
        assert!(rig.fill(window, &order[parts.len()..]).starts_with(whole));
    }
    assert_eq!(Rig::new(70, &[40, 59]).fill(&mut Window::default(), &[0, 1]), "Later 0 at 0");
}

#[test]
fn a_range_is_misplaced_if_its_place_form_or_ring_changes() {
    let (mut rig, packed) = (Rig::new(20, &[10; 3]), |choice| Choice { packed: true, ..choice });
    rig.pool.assign(rig.ids[0], RESIDENT, size(10));
    assert_eq!([0, 1].map(|at| rig.operator(at)), ["load 0", "Demand 1 at 0"]);
    let misplaced = |at: usize| {
        let changes = [
            (RESIDENT, 20),
            (RESIDENT, 30),
            (packed(RESIDENT), 20),
            (STREAMED, 20),
            (STREAMED, 30),
            (packed(STREAMED), 20),
        ];
        changes.map(|(choice, ring)| u8::from(rig.pool.is_misplaced(rig.ids[at], choice, ring)))
    };
    assert_eq!([0, 1, 2].map(misplaced), [[0, 0, 1, 1, 1, 1], [1, 1, 1, 0, 1, 1], [0; 6]]);
    assert_eq!((rig.pool.resident_bytes(), rig.pool.choice(rig.ids[0])), (10, Some(RESIDENT)));
    rig.pool.remove(rig.ids[0]);
    assert_eq!((rig.pool.resident_bytes(), rig.pool.choice(rig.ids[0]), rig.run()), (0, None, "evict 0".into()));
}

#[test]
fn admitted_ranges_give_way_oldest_first_if_they_could_stream() {
    let mut rig = Rig::new(10, &[10, 11, 10, 10, 10]);
    rig.ids.iter().for_each(|&id| rig.pool.admit(id));
    let (ids, pool) = (rig.ids, &mut rig.pool);
    assert_eq!(pool.make_room(9, 60, |_| true), Some(vec![]));
    assert_eq!(pool.make_room(20, 60, |id| id != ids[2]), Some(vec![ids[0], ids[3]]));
    assert_eq!(pool.make_room(50, 60, |_| true), None);
    pool.assign(ids[0], STREAMED, size(10));
    assert_eq!((pool.make_room(20, 60, |_| true), pool.resident_bytes()), (Some(vec![ids[2]]), 41));
}

#[test]
fn a_range_that_comes_on_the_device_is_stored_before_it_leaves_and_an_extract_needs_its_slot() {
    let mut rig = Rig::new(10, &[10, 1]);
    rig.pool.add(rig.ids[0], size(10), true);
    assert!(rig.pool.is_present(rig.ids[0]));
    assert_eq!((rig.pool.evict(rig.ids[0]), rig.run()), (false, "spill 0".into()));
    rig.pool.add_extract(rig.ids[1], rig.ids[0], Some(11), false);
    assert_eq!(rig.pin(&[1]), Pinning::NoRoom);
}

#[test]
fn a_window_starts_afresh_when_a_range_that_it_counts_on_is_evicted_or_reassigned() {
    for is_reassigned in [false, true] {
        let (mut rig, window) = (Rig::new(20, &[10; 2]), &mut Window::default());
        rig.fill(window, &[0, 1]);
        if is_reassigned {
            rig.pool.assign(rig.ids[0], STREAMED, size(10));
            assert_eq!(rig.fill(window, &[1]), "");
            assert_eq!(rig.pool.frames[rig.ids[0]].wanted, 0);
        } else {
            rig.pool.evict(rig.ids[1]);
            assert_eq!(rig.fill(window, &[0, 1]), "waste 1, Later 1 at 10");
        }
    }
}

#[test]
fn a_window_that_found_no_room_follows_a_fetch_by_another() {
    let (mut rig, window) = (Rig::new(20, &[10; 3]), &mut Window::default());
    rig.pool.want(rig.ids[0]);
    rig.operator(0);
    rig.pin(&[1]);
    assert_eq!(rig.fill(window, &[2]), "Demand 1 at 10");
    assert_eq!(rig.operator(2), "evict 0, Demand 2 at 0");
    rig.fill(window, &[2]);
    assert_eq!(rig.pool.frames[rig.ids[2]].wanted, 1);
}

#[test]
fn a_partial_fetch_is_never_of_a_packed_range_and_ends_with_its_range() {
    let (mut rig, window) = (Rig::new(100, &[60, 70, 80]), &mut Window::default());
    rig.pool.assign(rig.ids[1], Choice { packed: true, ..STREAMED }, size(70));
    assert_eq!(rig.fill(window, &[0, 1]), "Later 0 at 0");
    rig.pool.assign(rig.ids[1], STREAMED, size(70));
    assert_eq!(rig.fill(window, &[0, 1]), "part 1 60..100");
    window.reset(&mut rig.pool);
    assert_eq!(rig.fill(window, &[0, 2]), "");
    rig.pool.remove(rig.ids[1]);
    window.reset(&mut rig.pool);
    assert_eq!(rig.fill(window, &[0, 2]), "part 2 60..100");
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    /// A model of the ring's bytes follows the commands.
    #[test]
    fn no_history_overwrites_a_pinned_or_dirty_range(
        sizes in prop::collection::vec(prop_oneof![1 => Just(0), 9 => 1..90_usize], 2..9),
        events in prop::collection::vec((0..8_u8, 0..64_usize), 1..200),
    ) {
        let (Rig { mut pool, ids }, mut window) = (Rig::new(100, &sizes), Window::default());
        let (mut slots, mut pinned, mut dirty) = (HashMap::<RangeId, Range<usize>>::new(), Vec::new(), Vec::new());
        for (event, number) in events {
            let id = ids[number % ids.len()];
            match event {
                0..3 => pinned.extend((pool.pin([id].into_iter()) == Pinning::Pinned).then_some(id)),
                3 | 4 => pinned.pop().into_iter().for_each(|id| pool.unpin(id)),
                5 => pinned.last().into_iter().for_each(|&id| (pool.mark_dirty(id), dirty.push(id)).1),
                6 => window.advance(&mut pool),
                _ => window.fill(&mut pool, |ahead| {
                    (ahead < 9).then(|| Expected { id: Some(ids[(number + ahead) % ids.len()]), ..Expected::default() })
                }),
            }
            for command in pool.take_commands() {
                let is_free = |bytes: &Range<usize>| slots.values().all(|it| it.is_empty() || bytes.is_empty() || it.end <= bytes.start || bytes.end <= it.start);
                match &command {
                    Command::Fetch { id, slot, .. } => {
                        let slot = slot.clone().unwrap();
                        prop_assert!(slot.end <= 100 && is_free(&slot) && slots.insert(*id, slot).is_none());
                    }
                    Command::FetchPart { slot, free, .. } => prop_assert!(slot.end <= 100 && is_free(free)),
                    Command::Spill { id, .. } => dirty.retain(|dirty| dirty != id),
                    Command::Evict { id, .. } => {
                        prop_assert!(!pinned.contains(id) && !dirty.contains(id) && slots.remove(id).is_some());
                    }
                }
                pool.finish(&command, true);
            }
            prop_assert!(pinned.iter().all(|id| slots.contains_key(id)));
            prop_assert_eq!(pool.taken_bytes, pool.frames.values().map(Frame::taken_bytes).sum::<usize>());
        }
        pinned.into_iter().for_each(|id| pool.unpin(id));
        window.reset(&mut pool);
        prop_assert_eq!((pool.pins, pool.queued, pool.taken_bytes), (0, 0, 0));
    }
}
