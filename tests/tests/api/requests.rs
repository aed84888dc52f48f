//! Requests in which several models take turns, and what reports and forecasts say of them.

use flextensor::{Budget, Config, Offloadable, Offloaded, Runtime};
use flextensor_tests::*;
use tch::{Device, Tensor, nn};

#[derive(Offloadable)]
struct Encoder(Stack);
#[derive(Offloadable)]
struct Denoiser(Stack);
#[derive(Offloadable)]
struct Decoder(Stack);

const DEPTHS: [usize; 3] = [30, 60, 30];
const STEPS: u64 = 20;
const LAYER: u64 = MATRIX + 4 * WIDTH as u64;

struct Pipeline {
    runtime: Runtime,
    models: (Offloaded<Encoder>, Offloaded<Denoiser>, Offloaded<Decoder>),
    x: Tensor,
}

type Checkpoints = [Fixture<Stack, Box<dyn Fn(&nn::Path) -> Stack>>; 3];

fn checkpoints(device: Device) -> Checkpoints {
    DEPTHS.map(|depth| Fixture::new(device, Box::new(Stack::of(depth)) as Box<dyn Fn(&nn::Path) -> Stack>))
}

/// The link is slow enough to be what limits a request.
fn slow(device: Device, layers: u64) -> Config {
    config(device, layers * LAYER).packing(false).host_budget(Budget::Bytes(0)).max_read_rate(400_000_000)
}

impl Pipeline {
    fn new([encoder, denoiser, decoder]: &Checkpoints, config: Config) -> Self {
        let runtime = Runtime::new(config).unwrap();
        let models = (
            runtime.load(encoder.path(), |vs| Encoder(Stack::of(DEPTHS[0])(vs))).unwrap(),
            runtime.load(denoiser.path(), |vs| Denoiser(Stack::of(DEPTHS[1])(vs))).unwrap(),
            runtime.load(decoder.path(), |vs| Decoder(Stack::of(DEPTHS[2])(vs))).unwrap(),
        );
        Self { x: input(runtime.device()), runtime, models }
    }

    fn moved(&self) -> u64 {
        let counters = self.runtime.report().counters;
        counters.streamed_bytes + counters.loaded_bytes
    }

    /// Runs a request, checks it, and returns the bytes that it moved. `around` is given the denoiser's loop to run.
    fn request(&self, [encoder, denoiser, decoder]: &Checkpoints, around: impl Fn(&mut dyn FnMut())) -> u64 {
        let (before, _no_grad) = (self.moved(), tch::no_grad_guard());
        let mut x = self.models.0.0.forward(&self.x);
        around(&mut || (0..STEPS).for_each(|_| x = self.models.1.0.forward(&x)));
        let found = self.models.2.0.forward(&x);
        let expected = (0..STEPS).fold(encoder.plain.forward(&self.x), |x, _| denoiser.plain.forward(&x));
        assert_same(&found, &decoder.plain.forward(&expected));
        self.moved() - before
    }

    fn requests<const N: usize>(&self, checkpoints: &Checkpoints) -> [u64; N] {
        [(); N].map(|()| self.request(checkpoints, |run| run()))
    }
}

/// The bytes that a request moves if whatever is needed furthest ahead is evicted, and one layer at a time passes through.
fn least_bytes(layers: u64) -> u64 {
    let (all, denoiser) = (DEPTHS.iter().sum::<usize>() as u64, DEPTHS[1] as u64);
    (all - (layers - 1) + (STEPS - 1) * denoiser.saturating_sub(layers - 1)) * LAYER
}

#[track_caller]
fn assert_near(found: f64, expected: f64) {
    assert!((found / expected - 1.0).abs() <= 0.15, "{found}, not {expected}");
}

on_each_device!(a_pipeline_moves_little_more_than_its_budget_forces_it_to);
fn a_pipeline_moves_little_more_than_its_budget_forces_it_to(device: Device) {
    let checkpoints = checkpoints(device);
    for layers in [30, 70] {
        let pipeline = Pipeline::new(&checkpoints, slow(device, layers));
        let (moved, least) = (pipeline.requests::<4>(&checkpoints), least_bytes(layers));
        let shares = moved.map(|bytes| bytes as f64 / least as f64);
        // The first request begins with nothing on the device.
        assert!(
            moved[0] <= 2 * (least + layers * LAYER) && shares[2..].iter().all(|share| *share <= 1.15),
            "{shares:?}"
        );
        assert_streamed(&pipeline.runtime);
    }
}

on_each_device!(reports_and_forecasts_cover_a_request_and_name_its_models);
fn reports_and_forecasts_cover_a_request_and_name_its_models(device: Device) {
    let checkpoints = checkpoints(device);
    let pipeline = Pipeline::new(&checkpoints, slow(device, 70));
    let [.., moved] = pipeline.requests::<4>(&checkpoints);
    let (report, forecast) = (pipeline.runtime.report(), pipeline.runtime.forecast(70 * LAYER).unwrap());
    let models: Vec<_> = report.models.iter().map(|model| (model.name.as_str(), model.passes.round() as u64)).collect();
    assert_eq!(models, [("Encoder", 1), ("Denoiser", STEPS), ("Decoder", 1)]);
    assert!(report.to_string().contains("Denoiser × 20") && report.to_string().contains("ms a request"), "{report}");
    assert_eq!(forecast.models, "Encoder, Denoiser, Decoder");
    assert_near(report.models.iter().map(|model| model.streamed_bytes).sum::<u64>() as f64, moved as f64);
    assert_near(forecast.streamed_bytes as f64, moved as f64);

    let forecast = pipeline.runtime.forecast(40 * LAYER).unwrap();
    pipeline.runtime.set_budget(Budget::Bytes(40 * LAYER)).unwrap();
    assert_near(forecast.streamed_bytes as f64, pipeline.requests::<2>(&checkpoints)[1] as f64);
}

on_each_device!(a_stored_profile_never_makes_a_first_request_move_more);
fn a_stored_profile_never_makes_a_first_request_move_more(device: Device) {
    let (checkpoints, folder) = (checkpoints(device), tempfile::tempdir().unwrap());
    let [without, with] = [0, 3].map(|profiles| {
        let pipeline = Pipeline::new(&checkpoints, slow(device, 70).profile_storage_dir(folder.path()));
        assert_eq!(pipeline.runtime.report().counters.profiles_loaded, profiles);
        pipeline.moved() + pipeline.requests::<2>(&checkpoints)[0]
    });
    assert!(with <= without && with as f64 <= 1.15 * (least_bytes(70) + 70 * LAYER) as f64, "{with} against {without}");
}

on_each_device!(a_loop_that_is_kept_resident_moves_nothing_from_the_first_request_on);
fn a_loop_that_is_kept_resident_moves_nothing_from_the_first_request_on(device: Device) {
    let checkpoints = checkpoints(device);
    let pipeline = Pipeline::new(&checkpoints, slow(device, 70));
    for _ in 0..3 {
        pipeline.request(&checkpoints, |run| {
            let (_resident, before) = (pipeline.runtime.keep_resident(&pipeline.models.1).unwrap(), pipeline.moved());
            run();
            // What is left of the budget may be filled for the decoder.
            assert!(pipeline.moved() - before <= 12 * LAYER, "{}", pipeline.runtime.report());
        });
    }
}

#[test]
fn a_run_with_everything_resident_forecasts_a_smaller_budget() {
    let (fixture, x) = (Fixture::new(with_one_thread(Device::Cpu), Stack::of(100)), input(Device::Cpu));
    let (rate, budget) = (50e6, Budget::OfWeights(0.35));
    let model = fixture.load_with(slow(Device::Cpu, 101).max_read_rate(rate as u64)).unwrap();
    let pass = || tch::no_grad(|| assert_same(&model.forward(&x), &fixture.plain.forward(&x)));
    (0..4).for_each(|_| pass());
    let forecast = model.runtime().forecast(budget).unwrap();
    model.runtime().set_budget(budget).unwrap();
    let streamed = [(); 3].map(|()| (pass(), model.runtime().report().counters.streamed_bytes).1);
    let (bytes, report) = ((streamed[2] - streamed[1]) as f64, model.runtime().report());
    assert_near(forecast.streamed_bytes as f64, bytes);
    // The limit on the rate is what a pass takes at the least. A busy machine can only make the link seem slower.
    assert!(
        forecast.pass_seconds >= 0.85 * bytes / rate && report.verdict.contains("more would make it"),
        "{forecast:?}\n{report}"
    );
}
