//! What the disk delivers without the library.

use flextensor_tests::{median_seconds, medians};
use memmap2::{Advice, MmapMut};
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Barrier;
use std::sync::mpsc::channel;
use std::time::Instant;
use tch::{Device, Kind, Tensor};

const MIB: usize = 1 << 20;
const READERS: usize = 4;

/// The file, opened for direct reads, and how much of it is read.
fn open(path: &Path) -> (File, u64) {
    let file = File::options().read(true).custom_flags(rustix::fs::OFlags::DIRECT.bits() as i32).open(path).unwrap();
    let len = file.metadata().unwrap().len().min(8 << 30);
    (file, len)
}

/// Memory in huge pages, which has been touched.
fn buffer(len: usize) -> MmapMut {
    let mut buffer = MmapMut::map_anon(len.next_multiple_of(2 * MIB)).unwrap();
    buffer.advise(Advice::HugePage).unwrap();
    buffer.fill(0);
    buffer
}

/// Bytes a second of reads of 8 MiB by four threads, into memory that nothing else touches.
pub fn rate(path: &Path) -> f64 {
    const PIECE: usize = 8 * MIB;
    let ((file, len), mut memory) = (open(path), buffer(READERS * PIECE));
    let seconds = median_seconds(3, || {
        std::thread::scope(|scope| {
            for (first, buffer) in memory.chunks_mut(PIECE).enumerate() {
                let (file, offsets) = (&file, ((first * PIECE) as u64..len).step_by(READERS * PIECE));
                scope.spawn(move || offsets.for_each(|offset| assert!(file.read_at(buffer, offset).unwrap() > 0)));
            }
        })
    });
    len as f64 / seconds
}

/// Bytes a second when each read of so many bytes can begin only once the last has ended, as an expert's can. A read is made
/// in two halves at once if that is faster.
pub fn rate_in_turn(path: &Path, piece: usize) -> f64 {
    let ((file, len), mut memory) = (open(path), buffer(piece));
    let reads = (len / piece as u64).min(128);
    let mut seconds = |parts: usize| {
        let (file, turn) = (&file, &Barrier::new(parts));
        let read = move |(part, buffer): (usize, &mut [u8])| {
            for offset in (0..reads).map(|at| at * 37 % reads * piece as u64 + (part * piece / parts) as u64) {
                assert!(file.read_at(buffer, offset).unwrap() > 0);
                turn.wait();
            }
        };
        median_seconds(5, || {
            let parts = memory[..piece].chunks_mut(piece / parts).enumerate();
            std::thread::scope(|scope| parts.for_each(|part| drop(scope.spawn(move || read(part)))))
        })
    };
    reads as f64 * piece as f64 / seconds(1).min(seconds(2))
}

/// The seconds of some work and of reading so many bytes at the same time, with neither waiting for the other. Reads take
/// cores and memory bandwidth too, so nothing that streams those bytes can be faster.
pub fn seconds_beside(path: &Path, bytes: usize, work: impl FnOnce()) -> f64 {
    let piece = (bytes / 2).next_multiple_of(4096).clamp(4096, 4 * MIB);
    let ((file, len), mut memory, began) = (open(path), buffer(2 * piece), Instant::now());
    std::thread::scope(|scope| {
        for (first, buffer) in memory.chunks_mut(piece).take(2).enumerate() {
            let (file, offsets) = (&file, (first * piece..bytes).step_by(2 * piece));
            let wrapped = move |offset: usize| offset as u64 % (len / 4096 * 4096);
            scope.spawn(move || offsets.for_each(|at| assert!(file.read_at(buffer, wrapped(at)).unwrap() > 0)));
        }
        work();
    });
    began.elapsed().as_secs_f64()
}

/// Bytes a second of reads into a ring of three slots, each of which libtorch sums before it is filled again. Only the
/// time in the reads counts. A virtual disk copies with a core of the host, which must take the slot out of our caches.
pub fn rate_in_use(path: &Path, ring: usize) -> f64 {
    let piece = (ring / 3).next_multiple_of(MIB).max(MIB);
    let ((file, len), mut memory) = (open(path), buffer(3 * piece));
    let ((free, freed), (fill, filled)) = (channel(), channel());
    memory.chunks_exact_mut(piece).take(3).for_each(|slot| free.send(slot).unwrap());
    std::thread::scope(|scope| {
        let reader = scope.spawn(move || {
            let read = |(offset, slot): (u64, _)| {
                let slot: &mut [u8] = slot;
                let seconds = median_seconds(1, || assert!(file.read_at(&mut *slot, offset).unwrap() > 0));
                fill.send(slot).unwrap();
                seconds
            };
            len as f64 / (0..len).step_by(piece).zip(freed).map(read).sum::<f64>()
        });
        for slot in filled {
            // SAFETY: the slot holds that many elements, and outlives the tensor.
            let values =
                unsafe { Tensor::from_blob(slot.as_ptr(), &[piece as i64 / 4], &[1], Kind::Float, Device::Cpu) };
            drop(values.sum(None));
            // The reader may have finished.
            let _ = free.send(slot);
        }
        reader.join().unwrap()
    })
}

pub fn run() {
    const RINGS: [usize; 5] = [6, 24, 48, 96, 192];
    let mut file = tempfile::NamedTempFile::new().unwrap();
    (0..640).for_each(|_| file.write_all(&[0x3c; MIB]).unwrap());
    file.as_file().sync_all().unwrap();
    println!("| Ring, MiB | Rate in use, as a share of the floor's: least | Median | Most |\n|---|---|---|---|");
    let round = |_| {
        let unused = rate(file.path());
        RINGS.map(|ring| rate_in_use(file.path(), ring * MIB) / unused)
    };
    let rounds: Vec<_> = (0..41).map(round).collect();
    for (at, median) in medians(rounds.iter().copied()).into_iter().enumerate() {
        let [least, most] = [f64::min, f64::max].map(|pick| rounds.iter().map(|round| round[at]).fold(median, pick));
        println!("| {} | {least:.2} | {median:.2} | {most:.2} |", RINGS[at]);
    }
}
