//! Saving and releasing an offloaded model.

use flextensor_tests::*;
use tch::{Device, nn};

on_each_device!(saving_writes_the_current_weights_within_the_budget);
fn saving_writes_the_current_weights_within_the_budget(device: Device) {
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
}

on_each_device!(a_var_stores_own_save_writes_the_current_weights_in_either_format);
fn a_var_stores_own_save_writes_the_current_weights_in_either_format(device: Device) {
    let (fixture, x) = (Fixture::new(device, Stack::of(8)), input(device));
    let models = fixture.both_ways(4 * MATRIX);
    let edit = |stack: &Stack| tch::no_grad(|| drop([0, 3, 6].map(|at| stack.layers[at].ws.get(5).neg_())));
    edit(&fixture.plain);
    for model in models {
        drop(model.forward(&x));
        edit(&model);
        for (name, is_tchs_own) in
            ["own.safetensors", "own.ot"].into_iter().flat_map(|name| [(name, true), (name, false)])
        {
            let path = fixture.folder.path().join(name);
            if is_tchs_own { nn::VarStore::save(model.var_store(), &path) } else { model.var_store().save(&path) }
                .unwrap();
            let (reloaded, mut vars) = fixture.twin();
            tch::no_grad(|| vars.variables().values_mut().for_each(|variable| drop(variable.zero_())));
            vars.load(&path).unwrap();
            assert_same(&reloaded.forward(&x), &fixture.plain.forward(&x));
        }
        assert_streamed(model.runtime());
    }
}

on_each_device!(converted_weights_are_saved_in_either_format);
fn converted_weights_are_saved_in_either_format(device: Device) {
    let mut fixture = Fixture::new(device, Stack::of(8));
    let checkpoint = flextensor::Checkpoint::new(fixture.path()).kind(tch::Kind::Half);
    let model = runtime(device, 2 * MATRIX).load(checkpoint, Stack::of(8)).unwrap();
    fixture.vars.half();
    for name in ["half.safetensors", "half.ot"] {
        let (path, mut vars) = (fixture.folder.path().join(name), nn::VarStore::new(device));
        model.var_store().save(&path).unwrap();
        let reloaded = Stack::of(8)(&vars.root());
        vars.load(&path).unwrap();
        reloaded.layers.iter().zip(&fixture.plain.layers).for_each(|(found, plain)| assert_same(&found.ws, &plain.ws));
    }
}

#[test]
fn a_failed_save_leaves_the_old_file() {
    let fixture = Fixture::new(Device::Cpu, Stack::of(8));
    // While someone has the file open for writing, there is no lease on it.
    let writer = std::fs::File::options().write(true).open(fixture.path()).unwrap();
    let (model, target) = (fixture.load(2 * MATRIX), fixture.folder.path().join("target.safetensors"));
    std::fs::write(&target, "old").unwrap();
    writer.set_len(MATRIX).unwrap();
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

on_each_device!(released_tensors_are_ordinary_and_need_no_file);
fn released_tensors_are_ordinary_and_need_no_file(device: Device) {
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
}
