//! Row-parallel operations in chunks.

use flextensor::memory::{Chunks, peak_bytes};
use flextensor::{Offloadable, offload_block};
use flextensor_tests::*;
use tch::{Device, Kind, TchError, Tensor, nn};

fn rows(count: i64, device: Device) -> Tensor {
    Tensor::randn([count, WIDTH], (Kind::Float, device))
}

on_each_device!(every_way_of_chunking_covers_every_row_once);
fn every_way_of_chunking_covers_every_row_once(device: Device) {
    let ways =
        [Chunks::off(), Chunks::count(1), Chunks::count(7), Chunks::count(999), Chunks::auto(), Chunks::within(20_000)];
    for (chunks, count) in ways.into_iter().flat_map(|chunks| [0, 1, 100].map(|count| (chunks, count))) {
        let (x, y) = (rows(count, device), rows(count, device));
        let product = |[x, y]: [&Tensor; 2]| x * y;
        assert_same(&chunks.run([&x, &y], product), &(&x * &y));
        assert_same(&chunks.add_input().run([&x, &y], product), &(&x + &x * &y));
        for (chunks, expected) in [(chunks, &x * &y), (chunks.add_input(), &x + &x * &y)] {
            let buffer = x.copy();
            assert_eq!(chunks.in_place().run([&buffer, &y], product).data_ptr(), buffer.data_ptr());
            assert_same(&buffer, &expected);
        }
    }
}

#[test]
fn gradients_flow_through_chunks() {
    let x = rows(10, Device::Cpu).set_requires_grad(true);
    Chunks::count(3).add_input().run([&x], |[x]| x * x).sum(None).backward();
    assert!(x.grad().allclose(&(2.0 * &x + 1.0), 1e-5, 1e-6, false));
}

#[test]
fn mismatched_lengths_are_errors() {
    let (x, short) = (rows(10, Device::Cpu), rows(9, Device::Cpu));
    let chunks = Chunks::count(2);
    assert_fails(chunks.run([&x, &short], |[x, _]| x.f_neg()), &["same number of rows", "[9, 256]"]);
    assert_fails(chunks.run([&x.sum(None)], |[x]| x.f_neg()), &["same number of rows"]);
    assert_fails(chunks.run([&x], |[x]| x.f_narrow(0, 0, 1)), &["[5, 256] gave a result of the shape [1, 256]"]);
    assert_fails(chunks.add_input().run([&x], |[x]| x.f_narrow(1, 0, 1)), &["gave a result of the shape [5, 1]"]);
    assert_fails(Chunks::count(0).run([&x], |[x]| x.f_neg()), &["over 0"]);
    assert_fails(Chunks::within(10).run([&x], |[x]| x.f_neg()), &["one row needs"]);
}

on_each_device!(a_chunk_that_runs_out_of_memory_is_halved_and_applied_once);
fn a_chunk_that_runs_out_of_memory_is_halved_and_applied_once(device: Device) {
    // More than any device has, for a chunk of over six rows.
    let work = |x: &Tensor| -> Result<Tensor, TchError> {
        drop(Tensor::f_empty([if x.size()[0] > 6 { 1 << 60 } else { 1 }], (Kind::Uint8, device))?);
        x.f_square()
    };
    let (x, chunks) = (rows(50, device), Chunks::count(2).add_input().in_place());
    let expected = &x + x.square();
    assert_same(&chunks.run([&x.copy()], |[x]| work(x)).unwrap(), &expected);
    assert_same(&chunks.run([&x.copy()], |[x]| work(x).unwrap()), &expected);
    assert!(Chunks::off().run([&x], |[x]| work(x)).is_err());
    assert!(chunks.run([&x], |[x]| work(&x.shallow_clone().neg_())).is_err());
}

#[derive(Offloadable)]
struct Wide {
    up: nn::Linear,
    down: nn::Linear,
    chunks: Chunks,
}

impl Wide {
    fn new(vs: nn::Path) -> Self {
        let linear = |name, inputs, outputs| nn::linear(&vs / name, inputs, outputs, Default::default());
        Self { up: linear("up", WIDTH, 8 * WIDTH), down: linear("down", 8 * WIDTH, WIDTH), chunks: Chunks::count(8) }
    }

    #[offload_block(chunks = self.chunks.add_input())]
    fn forward(&self, x: &Tensor) -> Tensor {
        x.apply(&self.up).relu().apply(&self.down)
    }

    #[offload_block(chunks = Chunks::count(3), split(x, mask))]
    fn masked(&self, scale: f64, x: &Tensor, mask: &Tensor) -> Result<Tensor, TchError> {
        if scale == 0.0 {
            return x.f_zeros_like();
        }
        Ok(x.f_mul(mask)? * scale)
    }
}

on_each_device!(the_macro_chunks_and_that_saves_memory);
fn the_macro_chunks_and_that_saves_memory(device: Device) {
    let (vars, x, _no_grad) = (nn::VarStore::new(device), rows(1024, device), tch::no_grad_guard());
    let mut wide = Wide::new(vars.root());
    assert_same(&wide.masked(2.0, &x, &x).unwrap(), &(&x * &x * 2.0));
    drop(wide.forward(&x));
    let [(whole, unchunked), (eighths, chunked), (_, limited)] =
        [Chunks::off(), Chunks::count(8), Chunks::within(1 << 20)].map(|chunks| {
            wide.chunks = chunks;
            peak_bytes(device, || wide.forward(&x))
        });
    assert!(whole.allclose(&eighths, 1e-3, 1e-3, false));
    assert!(4 * chunked <= unchunked && limited <= (1 << 20) + 5 * MATRIX, "{unchunked}, {chunked}, {limited}");
}

on_each_device!(weights_move_once_for_all_chunks);
fn weights_move_once_for_all_chunks(device: Device) {
    let fixture = Fixture::new(device, |vs: &nn::Path| (0..8).map(|at| Wide::new(vs / at)).collect::<Vec<_>>());
    let (x, _no_grad) = (rows(64, device), tch::no_grad_guard());
    let run = |model: &Vec<Wide>| model.iter().fold(x.copy(), |x, wide| wide.forward(&x));
    for budget in [17 * MATRIX, 26 * MATRIX, 60 * MATRIX] {
        let model = fixture.load_with(config(device, budget).packing(false)).unwrap();
        let streamed_after = |passes| {
            (0..passes).for_each(|_| assert_same(&run(&model), &run(&fixture.plain)));
            model.runtime().report().counters.streamed_bytes
        };
        let before = streamed_after(3);
        assert!(streamed_after(5) - before <= 6 * fixture.weight_bytes(), "{}", model.runtime().report());
        assert_streamed(model.runtime());
    }
    let tight = fixture.load(9 * MATRIX);
    assert_same(&run(&tight), &run(&fixture.plain));
    assert!(tight.runtime().report().notes[0].contains("each chunk moves them"));
}

#[test]
fn a_weight_may_be_released_between_chunks() {
    let (fixture, x) = (Fixture::new(Device::Cpu, Stack::of(4)), input(Device::Cpu));
    let model = fixture.load(2 * MATRIX);
    let found =
        Chunks::count(3).run([&x], |[x]| (model.forward(x), model.runtime().release(&model.layers[0]).unwrap()).0);
    assert_same(&found, &Chunks::count(3).run([&x], |[x]| fixture.plain.forward(x)));
}
