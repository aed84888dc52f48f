//! The speed and the ratio of the packed format: on one core with each instruction set, and on a GPU if there is one.
//!
//! With a safetensors file as its argument, it also prints the ratio of that checkpoint in each float type.

use flextensor::__private::codec::{self, Isa, Layout};
use flextensor::__private::time_gpu_unpacking;
use flextensor_tests::{bytes_of, median_seconds};
use tch::{Kind, Tensor};

const FORMS: [(&str, Layout, Kind, Kind); 4] = [
    ("bf16", Layout::Brain, Kind::BFloat16, Kind::BFloat16),
    ("f16", Layout::Half, Kind::Half, Kind::Half),
    ("f32", Layout::Single, Kind::Float, Kind::Float),
    ("f32 from bf16", Layout::Single, Kind::BFloat16, Kind::Float),
];

fn main() {
    println!(
        "| Weights, 32 MiB of random normal | Ratio | On | Decoding, GB/s of output | Scan and encoding, GB/s |\n|---|---|---|---|---|"
    );
    for (name, layout, precision, kind) in FORMS {
        let random = |bytes: usize| {
            let count = (bytes / layout.element_bytes()) as i64;
            bytes_of(&(Tensor::randn([count], tch::kind::FLOAT_CPU) * 0.02).to_kind(precision).to_kind(kind))
        };
        let raw = random(32 << 20);
        let (shape, mut packed) = codec::encode_whole(Isa::best(), layout, &raw).unwrap();
        let (ratio, gigabytes, mut out) =
            (packed.len() as f64 / raw.len() as f64, raw.len() as f64 / 1e9, vec![1; raw.len()]);
        for isa in Isa::available() {
            let encoding = median_seconds(9, || {
                let mut scan = codec::Scan::new(isa, layout);
                raw.chunks(codec::PIECE).for_each(|piece| scan.add(piece));
                let shape = scan.finish().unwrap();
                for (index, piece) in raw.chunks(codec::PIECE).enumerate() {
                    codec::encode_piece(isa, &shape, index, piece, &mut |at, len, fill| {
                        fill(&mut packed[at..at + len])
                    })
                    .unwrap();
                }
            });
            let decoding = median_seconds(21, || codec::decode(isa, &shape, &packed, 0, &mut out).unwrap());
            assert!(out == raw);
            println!("| {name} | {ratio:.3} | {isa} | {:.1} | {:.1} |", gigabytes / decoding, gigabytes / encoding);
        }
        if tch::Cuda::is_available() {
            // Larger than the GPU's cache.
            let raw = raw.repeat(8);
            let rate = raw.len() as f64 / 1e9 / time_gpu_unpacking(layout, &raw).unwrap();
            println!(
                "| {name} | {ratio:.3} | GPU, 256 MiB | {rate:.0} (memory traffic {:.0}) | |",
                rate * (1.0 + ratio)
            );
        }
    }
    for file in std::env::args().filter(|argument| argument.ends_with(".safetensors")) {
        let tensors = Tensor::read_safetensors(&file).unwrap();
        for (name, layout, _, kind) in [FORMS[0], FORMS[1], FORMS[3]] {
            let sizes = tensors
                .iter()
                .map(|(_, tensor)| bytes_of(&tensor.to_kind(kind)))
                .map(|raw| (raw.len(), codec::encode_whole(Isa::best(), layout, &raw).unwrap().1.len().min(raw.len())));
            let (raw, packed) = sizes.fold((0, 0), |sums, sizes| (sums.0 + sizes.0, sums.1 + sizes.1));
            println!("{file} as {name}: {:.4}", packed as f64 / raw as f64);
        }
    }
}
