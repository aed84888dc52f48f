//! Saving and releasing an offloaded model.

use flextensor_tests::*;
use tch::{Device, nn};

#[test]
fn saving_writes_the_current_weights_within_the_budget() {
    on_each_device(|device| {
        let (fixture, x) = (Fixture::new(device, Stack::of(8)), input(device));
        let models = fixture.both_ways(2 * MATRIX);
        let edit = |stack: &Stack| tch::no_grad(|| [1, 7].map(|index| stack.layers[index].ws.shallow_clone().neg_()));
        drop(edit(&fixture.plain));
        for model in models {
            drop((model.forward(&x), edit(&model)));
            // Over the very file that the first model streams from.
            model.save(fixture.path()).unwrap();
            let mut vars = nn::VarStore::new(device);
            let reloaded = Stack::of(8)(&vars.root());
            vars.load(fixture.path()).unwrap();
            [&reloaded, &model].iter().for_each(|stack| assert_same(&stack.forward(&x), &fixture.plain.forward(&x)));
            assert_streamed(model.runtime());
        }
        assert_eq!(std::fs::read_dir(fixture.folder.path()).unwrap().count(), 1);
    });
}

#[test]
fn a_var_stores_own_save_never_writes_wrong_values() {
    on_each_device(|device| {
        let (fixture, x) = (Fixture::new(device, Stack::of(8)), input(device));
        let model = fixture.load(2 * MATRIX);
        for name in ["own.safetensors", "own.ot"] {
            let path = fixture.folder.path().join(name);
            let saved = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| model.var_store().save(&path)));
            let mut vars = nn::VarStore::new(device);
            let reloaded = Stack::of(8)(&vars.root());
            match vars.load(&path) {
                Ok(()) => assert_same(&reloaded.forward(&x), &fixture.plain.forward(&x)),
                Err(_) => assert!(!matches!(saved, Ok(Ok(())))),
            }
        }
    });
}

#[test]
fn a_failed_save_leaves_the_old_file() {
    let fixture = Fixture::new(Device::Cpu, Stack::of(8));
    let (model, target) = (fixture.load(2 * MATRIX), fixture.folder.path().join("target.safetensors"));
    std::fs::write(&target, "old").unwrap();
    std::fs::File::options().write(true).open(fixture.path()).unwrap().set_len(MATRIX).unwrap();
    assert_fails(model.save(&target), &["truncated"]);
    assert_eq!(std::fs::read_to_string(&target).unwrap(), "old");
    assert_eq!(std::fs::read_dir(fixture.folder.path()).unwrap().count(), 2);
}

#[test]
fn a_model_without_a_var_store_saves_by_path() {
    let (fixture, x) = (Fixture::new(Device::Cpu, Stack::of(4)), input(Device::Cpu));
    std::fs::remove_file(fixture.path()).unwrap();
    flextensor::offload(fixture.twin().0, config(Device::Cpu, 2 * MATRIX)).unwrap().save(fixture.path()).unwrap();
    assert_same(&fixture.load(2 * MATRIX).forward(&x), &fixture.plain.forward(&x));
}

#[test]
fn released_tensors_are_ordinary_and_need_no_file() {
    on_each_device(|device| {
        for target in [device, Device::Cpu] {
            let fixture = Fixture::new(device, Stack::of(8));
            let mut models = fixture.both_ways(2 * MATRIX);
            for model in &mut models {
                drop(model.forward(&input(device)));
                model.release(target).unwrap();
                assert_eq!(model.runtime().report().memory.held_bytes, 0);
            }
            std::fs::write(fixture.path(), "").unwrap();
            for (model, _) in models.map(flextensor::Offloaded::into_parts) {
                for (layer, plain) in model.layers.iter().zip(&fixture.plain.layers) {
                    assert!(layer.ws.device() == target && !layer.ws.data_ptr().is_null() && layer.ws.requires_grad());
                    assert_same(&layer.ws, &plain.ws);
                }
            }
        }
    });
}
