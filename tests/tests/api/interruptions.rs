//! A process that forks, exits or is killed while the runtime is at work.

use crate::sharing::{segments, shared, unique};
use flextensor::{Checkpoint, Runtime};
use flextensor_tests::*;
use std::io::{BufRead, BufReader, Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::time::Duration;
use tch::{Device, Kind, Tensor, nn};

const CPU: Device = Device::Cpu;

/// Runs `child` in a forked process, once `meanwhile` has run in this one, and says whether it ended without a panic.
fn forked<T>(inherited: T, child: impl FnOnce(T), meanwhile: impl FnOnce(&T)) -> (T, bool) {
    let ((mut reader, mut writer), mut status) = (std::io::pipe().unwrap(), 0);
    // SAFETY: the child ends by `_exit`, or by the alarm if it hangs.
    unsafe {
        let id = libc::fork();
        if id == 0 {
            libc::alarm(30);
            reader.read_exact(&mut [0]).unwrap();
            libc::_exit(catch_unwind(AssertUnwindSafe(|| child(inherited))).is_err().into());
        }
        meanwhile(&inherited);
        writer.write_all(&[0]).unwrap();
        libc::waitpid(id, &mut status, 0);
    }
    (inherited, status == 0)
}

#[test]
fn a_forked_child_is_told_so_and_leaves_its_parents_weights_alone() {
    alone(|| {
        // libtorch's own threads do not survive a fork either.
        tch::set_num_threads(1);
        let (fixture, x, name) = (Fixture::new(CPU, Stack::of(12)), input(CPU), unique("forked"));
        let (model, _no_grad) = (fixture.load_with(shared(CPU, 4 * MATRIX, &name)).unwrap(), tch::no_grad_guard());
        let edit = |stack: &Stack| stack.layers.iter().for_each(|layer| drop(layer.ws.get(0).neg_()));
        [&*model, &fixture.plain].into_iter().for_each(edit);
        let child = |model: flextensor::Offloaded<Stack>| {
            assert_fails(model.layers[0].ws.f_sum(None), &["fork"]);
            assert_fails(model.save(fixture.folder.path().join("child.safetensors")), &["fork"]);
            assert!(model.runtime().report().verdict.contains("fork"));
            let mut layers = model.layers.iter().zip(&fixture.plain.layers);
            assert!(layers.all(|(found, plain)| read_directly(&found.ws) == read_directly(&plain.ws)));
            drop(model);
            let own = fixture.load(4 * MATRIX);
            edit(&own);
            assert_same(&own.forward(&x), &fixture.plain.forward(&x));
        };
        let (model, has_passed) = forked(model, child, |model| edit(model));
        assert!(has_passed && segments(&name).len() == 1);
        edit(&fixture.plain);
        // The parent still has its lease too.
        std::fs::write(fixture.path(), "").unwrap();
        (0..2).for_each(|_| assert_same(&model.forward(&x), &fixture.plain.forward(&x)));
        assert_streamed(model.runtime());
    });
}

#[test]
fn a_process_may_exit_while_weights_are_being_converted() {
    let construct = |vs: &nn::Path| (0..16).map(|at| vs.zeros(&at.to_string(), &[1 << 20])).collect::<Vec<_>>();
    if let Some(path) = role() {
        let model = runtime(CPU, 200 * MIB).load(Checkpoint::new(path).kind(Kind::Double), construct).unwrap();
        let _block = flextensor::Block::enter("all", &*model);
        drop(model[0].sum(None));
        std::process::exit(0);
    }
    let fixture = Fixture::new(CPU, construct);
    (0..4).for_each(|_| assert!(spawn(fixture.path().to_str().unwrap()).wait().unwrap().success()));
}

/// Writes checkpoints, profiles and caches, until it is killed.
fn write_everything(folder: &Path, construct: impl Fn(&nn::Path) -> Vec<Tensor>) {
    for round in 0..1000 {
        let config = config(CPU, 4 * MATRIX).max_read_rate(200_000_000).profile_storage_dir(folder);
        let runtime = Runtime::new(config.cache_dir(folder.join(format!("cache{round}")))).unwrap();
        let model = runtime.load(folder.join("model.safetensors"), &construct).unwrap();
        (0..3).for_each(|_| model.iter().for_each(|weight| drop(weight.sum(None))));
        println!("writing");
        model.save(folder.join(format!("{round}.safetensors"))).unwrap();
        model.var_store().save(folder.join(format!("{round}.ot"))).unwrap();
    }
}

#[test]
fn a_process_that_is_killed_while_it_writes_leaves_only_whole_files() {
    let construct = |vs: &nn::Path| -> Vec<_> {
        (0..24).map(|at| vs.add(&at.to_string(), Tensor::randn([400, 400], (Kind::BFloat16, CPU)), false)).collect()
    };
    if let Some(folder) = role() {
        return write_everything(Path::new(&folder), construct);
    }
    let fixture = Fixture::new(CPU, construct);
    for milliseconds in [5, 30, 100, 170] {
        let mut writer = spawn(fixture.folder.path().to_str().unwrap());
        assert!(BufReader::new(writer.stdout.as_mut().unwrap()).lines().any(|line| line.unwrap().contains("writing")));
        std::thread::sleep(Duration::from_millis(milliseconds));
        writer.kill().and_then(|()| writer.wait()).unwrap();
    }
    let mut paths = vec![fixture.folder.path().to_owned()];
    while let Some(path) = paths.pop() {
        match path.extension().and_then(|extension| extension.to_str()) {
            Some("safetensors") => assert_eq!(Tensor::read_safetensors(path).unwrap().len(), 24),
            Some("ot") => assert_eq!(Tensor::load_multi(path).unwrap().len(), 24),
            Some("json" | "packed") => {}
            _ => paths.extend(path.read_dir().expect("only folders are left").map(|entry| entry.unwrap().path())),
        }
    }
}
