//! Models that nobody annotated.

use flextensor::{Error, Offloadable, Opaque};
use flextensor_tests::*;
use tch::nn::{self, Module, ModuleT, RNN};
use tch::vision::*;
use tch::{Device, Kind, Tensor};

on_each_device!(closures_and_sequentials_stream_through_their_var_store);
fn closures_and_sequentials_stream_through_their_var_store(device: Device) {
    let construct = |vs: &nn::Path| {
        let hidden = layer(vs / "hidden");
        (0..6)
            .fold(nn::seq(), |seq, index| seq.add(layer(vs / index)).add_fn(Tensor::tanh))
            .add_fn(move |x| x.apply(&hidden))
    };
    let (fixture, x) = (Fixture::new(device, construct), input(device));
    fixture.assert_same_under(2 * MATRIX, |model| model.forward(&x));
    // The order of creation is a good guess.
    let model = fixture.load(4 * MATRIX);
    drop(model.forward(&x));
    assert!(model.runtime().report().counters.prefetches > 6);
}

#[derive(Offloadable)]
struct Recurrent {
    lstm: nn::LSTM,
    gru: nn::GRU,
    head: Box<dyn Module>,
    stack: Stack,
}

on_each_device!(a_derived_model_may_hold_recurrent_layers_and_boxed_modules);
fn a_derived_model_may_hold_recurrent_layers_and_boxed_modules(device: Device) {
    let fixture = Fixture::new(device, |vs: &nn::Path| Recurrent {
        lstm: nn::lstm(vs / "lstm", WIDTH, 64, nn::RNNConfig { num_layers: 2, train: false, ..Default::default() }),
        gru: nn::gru(vs / "gru", 64, WIDTH, nn::RNNConfig { train: false, ..Default::default() }),
        head: Box::new(layer(vs / "head")),
        stack: Stack::of(8)(vs),
    });
    let x = input(device).unsqueeze(0);
    let run = |model: &Recurrent| model.head.forward(&model.stack.forward(&model.gru.seq(&model.lstm.seq(&x).0).0));
    fixture.assert_same_under(5 * MATRIX, run);
}

/// At 15% of the weights, or the smallest budget if one layer is larger than that.
fn check<M: ModuleT>(device: Device, side: i64, construct: impl Fn(&nn::Path) -> M) {
    let fixture = Fixture::new(device, |vs: &nn::Path| Opaque(construct(vs)));
    // Several architectures start some scales at zero, which would hide the weights before them.
    let is_zero = |variable: &&mut Tensor| variable.count_nonzero(None).int64_value(&[]) == 0;
    tch::no_grad(|| {
        fixture.vars.variables().values_mut().filter(is_zero).for_each(|zeros| drop(zeros.uniform_(0.01, 0.1)))
    });
    fixture.save();
    let model = match fixture.load_with(config(device, fixture.weight_bytes() * 15 / 100)) {
        Err(Error::BudgetTooSmall { smallest, .. }) => fixture.load(smallest),
        loaded => loaded.unwrap(),
    };
    let image = Tensor::randn([1, 3, side, side], (Kind::Float, device));
    let expected = tch::no_grad(|| fixture.plain.forward_t(&image, false));
    assert!(bool::try_from(expected.isfinite().all()).unwrap());
    (0..2).for_each(|_| assert_same(&tch::no_grad(|| model.forward_t(&image, false)), &expected));
    assert_streamed(model.runtime());
}

macro_rules! architectures {
    ($($name:ident: $side:literal, $construct:expr;)*) => {$(
        on_each_device!($name);
        fn $name(device: Device) {
            check(device, $side, $construct);
        }
    )*};
}

architectures! {
    stock_alexnet: 224, |vs| alexnet::alexnet(vs, 10);
    stock_convmixer: 28, |vs| convmixer::c1024_20(vs, 10);
    stock_densenet: 224, |vs| densenet::densenet121(vs, 10);
    stock_dinov2: 56, dinov2::vit_small;
    stock_efficientnet: 64, |vs| efficientnet::b0(vs, 10);
    stock_inception: 96, |vs| inception::v3(vs, 10);
    stock_mobilenet: 64, |vs| mobilenet::v2(vs, 10);
    stock_resnet18: 64, |vs| resnet::resnet18(vs, 10);
    stock_resnet50: 64, |vs| resnet::resnet50(vs, 10);
    stock_squeezenet: 64, |vs| squeezenet::v1_1(vs, 10);
    stock_vgg: 224, |vs| vgg::vgg11_bn(vs, 10);
}
