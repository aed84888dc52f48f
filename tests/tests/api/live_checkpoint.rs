//! Someone writes to the checkpoint that a model streams from.

use flextensor_tests::*;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Command;
use tch::{Device, nn};

/// While it is open, the kernel grants no lease on the file. Some file systems never do.
fn prevent_leases(path: &std::path::Path) -> File {
    File::options().write(true).open(path).unwrap()
}

on_each_device!(saving_over_it_gives_a_whole_file_and_the_model_goes_on);
fn saving_over_it_gives_a_whole_file_and_the_model_goes_on(device: Device) {
    for is_tchs_own in [true, false] {
        let (fixture, x) = (Fixture::new(device, Stack::of(8)), input(device));
        let _writer = (!is_tchs_own).then(|| prevent_leases(&fixture.path()));
        let (model, path) = (fixture.load(2 * MATRIX), fixture.path());
        [&*model, &fixture.plain].iter().for_each(|stack| tch::no_grad(|| drop(stack.layers[2].ws.get(0).zero_())));
        if is_tchs_own { nn::VarStore::save(model.var_store(), path) } else { model.var_store().save(path) }.unwrap();
        for model in [fixture.load(2 * MATRIX), model] {
            assert_same(&model.forward(&x), &fixture.plain.forward(&x));
            assert_streamed(model.runtime());
        }
    }
}

on_each_device!(a_model_keeps_its_own_weights_whatever_another_program_does_to_the_file);
fn a_model_keeps_its_own_weights_whatever_another_program_does_to_the_file(device: Device) {
    let x = input(device);
    let commands =
        ["cp $1 $0", "cp -p $1 $0", "touch $0", "touch -c $0", ": > $0", "mv $1 $0", "chmod 400 $0", "rm $0"];
    for command in commands {
        let (fixture, other) = (Fixture::new(device, Stack::of(6)), Fixture::new(device, Stack::of(6)));
        let (models, expected) = ([fixture.load(2 * MATRIX), fixture.load(4 * MATRIX)], fixture.plain.forward(&x));
        let mut shell = Command::new("sh");
        let mut shell = shell.args(["-c", command]).args([fixture.path(), other.path()]).spawn().unwrap();
        while shell.try_wait().unwrap().is_none() {
            assert_same(&models[0].forward(&x), &expected);
        }
        assert!(shell.wait().unwrap().success(), "{command}");
        for model in models {
            (0..2).for_each(|_| assert_same(&model.forward(&x), &expected));
            assert!(read_directly(&model.layers[4].ws) == read_directly(&fixture.plain.layers[4].ws), "{command}");
            assert_streamed(model.runtime());
        }
    }
}

#[test]
fn without_a_lease_a_change_is_an_error_and_never_a_mix() {
    let x = input(Device::Cpu);
    let try_forward =
        |model: &Stack| model.layers.iter().try_fold(x.copy(), |x, layer| x.f_linear(&layer.ws, layer.bs.as_ref()));
    for (truncates, complaint) in [(true, "truncated while in use"), (false, "changed while in use")] {
        let fixture = Fixture::new(Device::Cpu, Stack::of(6));
        let (file, model) = (prevent_leases(&fixture.path()), fixture.load(2 * MATRIX));
        assert!(try_forward(&model).is_ok());
        let change =
            || if truncates { file.set_len(MATRIX) } else { file.write_all_at(&[7; 4096], 3 * MATRIX) }.unwrap();
        keeping_the_time(&fixture.path(), change);
        assert_fails(try_forward(&model), &["model.safetensors", complaint]);
    }
    let (fixture, other) = (Fixture::new(Device::Cpu, Stack::of(6)), Fixture::new(Device::Cpu, Stack::of(6)));
    let (_writer, model) = (prevent_leases(&fixture.path()), fixture.load(2 * MATRIX));
    fs::rename(other.path(), fixture.path()).unwrap();
    assert_same(&model.forward(&x), &fixture.plain.forward(&x));
}
