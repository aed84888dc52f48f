//! Turns, under schedules that shuttle chooses.

use super::*;
use crate::sync::explore;

/// The batches' numbers, as each of their jobs begins and ends.
type Log = Arc<Mutex<Vec<usize>>>;

fn submit(pool: &Pool, log: &Log, number: usize, turn: Turn) -> Arc<Batch> {
    let job = |_| -> Job {
        let log = log.clone();
        Box::new(move || {
            (0..2).for_each(|_| log.lock().push(number));
            if number == 2 { Err(Error::Device("unreadable".into())) } else { Ok(()) }
        })
    };
    pool.submit((0..2).map(job).collect(), None, turn, 200)
}

#[test]
fn a_paced_batch_begins_when_those_before_it_have_ended_in_any_way() {
    explore(500, || {
        let (pool, log) = (Pool::new("test", 3), Log::default());
        let batches: Vec<_> = (0..5).map(|number| submit(&pool, &log, number, Turn::Behind(99))).collect();
        batches[0].wait().unwrap();
        batches[1].abandon();
        // Nobody helps with the others, so the pool's own threads must get to them.
        while !batches[4].has_succeeded() {
            shuttle::thread::yield_now();
        }
        assert!(batches[2].wait().is_err() && batches[3].has_succeeded());
        let log = log.lock();
        assert!(log.is_sorted(), "{:?}", *log);
    });
}

#[test]
fn an_urgent_batch_does_not_wait_for_a_read_under_way() {
    explore(200, || {
        let (pool, log, gate) = (Pool::new("test", 2), Log::default(), Arc::new(Mutex::new(())));
        let (closed, slow) = (gate.lock(), gate.clone());
        let job: Job = Box::new(move || {
            drop(slow.lock());
            Ok(())
        });
        pool.submit(vec![job], None, Turn::Behind(0), 1000);
        let paced = submit(&pool, &log, 0, Turn::Behind(999));
        let urgent = submit(&pool, &log, 1, Turn::First);
        while !urgent.has_succeeded() {
            shuttle::thread::yield_now();
        }
        assert_eq!(*log.lock(), [1; 4]);
        drop(closed);
        paced.wait().unwrap();
    });
}

#[test]
fn the_pool_helps_with_an_awaited_batch_whatever_stands_before_it() {
    explore(200, || {
        let (pool, begun) = (Pool::new("test", 2), Arc::new(Mutex::new(0)));
        // A job ends only once three have begun.
        let job = |_| -> Job {
            let begun = begun.clone();
            Box::new(move || {
                *begun.lock() += 1;
                while *begun.lock() < 3 {}
                Ok(())
            })
        };
        pool.submit(vec![job(0)], None, Turn::Behind(0), 1000);
        while *begun.lock() == 0 {}
        submit(&pool, &Log::default(), 0, Turn::Behind(0));
        pool.submit((0..2).map(job).collect(), None, Turn::Behind(0), 1000).wait().unwrap();
        assert_eq!(*begun.lock(), 3);
    });
}
