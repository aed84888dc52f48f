//! The budget, as the kernel and the allocator count it. Each test has a process of its own, and libtorch's usual threads.

use flextensor::memory::Usage;
use flextensor::{Budget, Config, Runtime};
use flextensor_tests::*;
use rustix::process::{Resource, Rlimit, setrlimit};
use std::io::Write;
use tch::{Device, Kind, Tensor, nn};
use tempfile::NamedTempFile;

const CPU: Device = Device::Cpu;
/// The buffers of readers and of the spill file, a huge page, and what `malloc` keeps of activations.
const BUFFERS: u64 = 20 * MIB;
/// What tch and the runtime keep for each tensor.
const BOOKKEEPING: u64 = 2000;

/// A checkpoint of f32 tensors named by their index, each filled with it. It is written without a model in memory.
fn checkpoint(count: usize, shape: &[i64]) -> NamedTempFile {
    let (mut file, elements) = (NamedTempFile::new().unwrap(), shape.iter().product::<i64>() as usize);
    let entry = |at: usize| {
        let range = [at * elements * 4, (at + 1) * elements * 4];
        format!(r#""{at}":{{"dtype":"F32","shape":{shape:?},"data_offsets":{range:?}}}"#)
    };
    let header = format!("{{{}}}", (0..count).map(entry).collect::<Vec<_>>().join(","));
    let mut writer = std::io::BufWriter::new(&mut file);
    writer.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    for at in 0..count {
        let piece = (at as f32).to_le_bytes().repeat(elements.min(1 << 16));
        (0..elements * 4 / piece.len()).for_each(|_| writer.write_all(&piece).unwrap());
    }
    drop(writer);
    file
}

fn weights(count: usize, shape: &[i64]) -> impl Fn(&nn::Path) -> Vec<Tensor> {
    move |vs| (0..count).map(|at| vs.zeros(&at.to_string(), shape)).collect()
}

/// Uses every weight, and checks its value.
#[track_caller]
fn pass(weights: &[Tensor]) {
    let _no_grad = tch::no_grad_guard();
    weights.iter().enumerate().for_each(|(at, weight)| assert_eq!(weight.max().double_value(&[]), at as f64));
}

/// What the process takes on the device once libtorch has loaded the code that these tests run.
fn baseline(device: Device) -> u64 {
    let file = checkpoint(4, &[512, 512]);
    let model = runtime(device, 2 * MIB).load(file.path(), weights(4, &[512, 512])).unwrap();
    pass(&model);
    drop((model[0].tr().contiguous().to_kind(Kind::Half).max(), model));
    reserved_bytes(device)
}

#[track_caller]
fn assert_within(bytes: u64, limit: u64) {
    assert!(bytes <= limit, "{} MiB, where {} are allowed", bytes / MIB, limit / MIB);
}

on_each_device!(converting_a_var_store_stays_in_the_budget);
fn converting_a_var_store_stays_in_the_budget(device: Device) {
    alone(|| {
        let (file, before) = (checkpoint(200, &[512, 512]), baseline(device));
        let mut model = runtime(device, 8 * MIB).load(file.path(), weights(200, &[512, 512])).unwrap();
        let ((), growth) = rss_growth(|| {
            model.var_store_mut().half();
            pass(&model);
            model.var_store().root().double();
            pass(&model);
        });
        assert_within(if device == CPU { growth } else { reserved_bytes(device) - before }, 8 * MIB + 2 * BUFFERS);
        assert_eq!((model[7].kind(), model.runtime().report().memory.weight_bytes), (Kind::Double, 400 * MIB));
        assert_streamed(model.runtime());
    });
}

#[test]
fn a_lookup_takes_the_memory_of_its_rows() {
    alone(|| {
        let (file, _) = (checkpoint(1, &[4 << 20, 16]), baseline(CPU));
        let table = |vs: &nn::Path| nn::embedding(vs, 4 << 20, 16, Default::default());
        let model =
            runtime(CPU, 4 * MIB).load(flextensor::Checkpoint::new(file.path()).rename(|_| "weight".into()), table);
        let (model, rows) = (model.unwrap(), Tensor::arange(1 << 16, tch::kind::INT64_CPU) * 64);
        let (found, growth) = rss_growth(|| rows.apply(&*model));
        assert_same(&found, &Tensor::zeros([1 << 16, 16], tch::kind::FLOAT_CPU));
        assert_within(growth, 4 * MIB + BUFFERS);
    });
}

on_each_device!(a_smaller_budget_gives_the_memory_of_small_weights_back);
fn a_smaller_budget_gives_the_memory_of_small_weights_back(device: Device) {
    alone(|| {
        let (file, before) = (checkpoint(4000, &[32 << 10]), baseline(device));
        for is_written in [false, true] {
            let model = runtime(device, 540 * MIB).load(file.path(), weights(4000, &[32 << 10])).unwrap();
            tch::no_grad(|| model.iter().filter(|_| is_written).for_each(|weight| drop(weight.shallow_clone().abs_())));
            pass(&model);
            assert!(reserved_bytes(device) - before >= 490 * MIB);
            let working = model.runtime().report().memory.working_bytes;
            model.runtime().set_budget(Budget::Bytes(40 * MIB)).unwrap();
            assert_within(reserved_bytes(device) - before, 40 * MIB + BUFFERS + 4000 * BOOKKEEPING);
            pass(&model);
            assert_within(reserved_bytes(device) - before, 40 * MIB + BUFFERS + 4000 * BOOKKEEPING);
            // The weights that have left were never working memory.
            assert_within(model.runtime().report().memory.working_bytes, working + BUFFERS);
        }
    });
}

#[test]
fn resident_weights_take_few_mappings() {
    alone(|| {
        let (file, mappings) =
            (checkpoint(150, &[3 << 18]), || std::fs::read_to_string("/proc/self/maps").unwrap().lines().count());
        let model = runtime(CPU, 500 * MIB).load(file.path(), weights(150, &[3 << 18])).unwrap();
        // Threads have mappings too, and have started by now.
        pass(&model[..2]);
        let before = mappings();
        pass(&model);
        assert!(mappings() <= before + 20, "from {before} to {}", mappings());
    });
}

#[test]
fn a_weight_takes_under_a_kilobyte_more_than_in_plain_tch_and_its_profile_little_more() {
    alone(|| {
        const COUNT: usize = 100_000;
        let (file, vars, before) = (checkpoint(COUNT, &[16]), nn::VarStore::new(CPU), baseline(CPU));
        let (_plain, between) = (weights(COUNT, &[16])(&vars.root()), reserved_bytes(CPU));
        let model = runtime(CPU, 16 * COUNT as u64).load(file.path(), weights(COUNT, &[16])).unwrap();
        let loaded = reserved_bytes(CPU);
        // By then the profile has as many passes as it keeps.
        (0..4).for_each(|_| pass(&model));
        // The planner's memory is only passing. This waits for it, and then for a review that was queued behind.
        (0..2).for_each(|_| model.runtime().warm_up(|| ()).unwrap());
        let each = [between - before, loaded - between, reserved_bytes(CPU) - between].map(|all| all / COUNT as u64);
        let [plain, loaded, profiled] = each;
        assert!(loaded < plain + 1000 && profiled < plain + 1500, "{each:?}");
    });
}

#[test]
fn loading_saving_and_direct_reads_leave_only_the_budget() {
    alone(|| {
        let (file, before) = (checkpoint(200, &[512, 512]), baseline(CPU));
        let transposing = |vs: &nn::Path| -> Vec<_> {
            let transpose = |(at, weight): (usize, Tensor)| match at % 2 {
                0 => weight.tr().contiguous(),
                // libtorch cannot tell this one's shape in advance.
                _ => weight.masked_select(&weight.ge(0.0)),
            };
            weights(200, &[512, 512])(vs).into_iter().enumerate().map(transpose).collect()
        };
        let (model, growth) = rss_growth(|| runtime(CPU, 8 * MIB).load(file.path(), transposing).unwrap());
        assert_within(growth, 8 * MIB + 2 * BUFFERS);
        for name in ["saved.safetensors", "saved.ot"] {
            let (folder, vars) = (tempfile::tempdir().unwrap(), model.var_store());
            assert_within(rss_growth(|| vars.save(folder.path().join(name)).unwrap()).1, 2 * BUFFERS);
        }
        assert!(model.iter().zip(0_u8..).all(|(weight, at)| read_directly(weight)[..4] == f32::from(at).to_le_bytes()));
        std::thread::sleep(std::time::Duration::from_millis(200));
        (0..2).for_each(|_| pass(&model));
        assert_within(reserved_bytes(CPU) - before, 8 * MIB + 2 * BUFFERS);
    });
}

on_each_device!(under_an_automatic_budget_activations_get_their_room_from_the_weights);
fn under_an_automatic_budget_activations_get_their_room_from_the_weights(device: Device) {
    alone(|| {
        let (file, _) = (checkpoint(100, &[1 << 20]), baseline(device));
        // The margin is a tenth of a GPU, up to 4 GiB. All else is taken, but for a little more than the weights.
        let Usage { free_bytes, total_bytes, .. } = Usage::of(device).unwrap();
        let margin = if device == CPU { 128 * MIB } else { (total_bytes / 10).min(4 << 30) };
        let _taken =
            device.is_cuda().then(|| Tensor::empty([(free_bytes - margin - 500 * MIB) as i64], (Kind::Uint8, device)));
        if device == CPU {
            let current = Some(status_bytes("VmData:") + margin + 500 * MIB);
            setrlimit(Resource::Data, Rlimit { current, maximum: None }).unwrap();
        }
        let model =
            Runtime::new(Config::new().device(device)).unwrap().load(file.path(), weights(100, &[1 << 20])).unwrap();
        pass(&model);
        assert!(model.runtime().report().memory.held_bytes > 300 * MIB, "{}", model.runtime().report());

        let elements = (margin + 350 * MIB) as i64 / 4;
        let (small, _no_grad) = (Tensor::ones([1], (Kind::Float, device)), tch::no_grad_guard());
        let activations = small.expand([elements], false) + 1;
        pass(&model);
        assert_eq!(activations.min().double_value(&[]), 2.0);
        assert!(model.runtime().report().counters.streamed_bytes > 0);
        let weight_bytes = model.runtime().report().memory.weight_bytes;
        model[0].shallow_clone().set_data(&model[0].to_kind(Kind::Half));
        assert_eq!(model.runtime().report().memory.weight_bytes, weight_bytes - 2 * MIB);
        assert_fails(small.expand([1_i64 << 40], false).f_add(&small), &["memory"]);
        pass(&model);
    });
}
