//! `#[derive(Offloadable)]` and `patterns!` on the shapes of type that people write.

use flextensor::{Config, Offloadable, WeightInfo, patterns};
use flextensor_tests::*;
use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::sync::{Arc, Mutex, RwLock};
use tch::{Device, Kind, Tensor, nn};

fn tensor() -> Tensor {
    Tensor::ones([4], tch::kind::FLOAT_CPU)
}

/// The weights that a configuration leaves free to stream.
fn free_weights(model: impl Offloadable, config: Config) -> flextensor::Result<Vec<String>> {
    let names = Arc::new(Mutex::new(Vec::new()));
    let seen = names.clone();
    let note = move |weight: &WeightInfo| {
        seen.lock().unwrap().push(weight.name.to_owned());
        None
    };
    flextensor::offload(model, config.device(Device::Cpu).strategy(note))?;
    Ok(names.lock().unwrap().clone())
}

fn paths(model: impl Offloadable) -> String {
    free_weights(model, Config::new()).unwrap().join(" ")
}

#[derive(Offloadable)]
struct Unit;

#[derive(Offloadable)]
struct Pair(Tensor, #[offload(skip)] Tensor, Unit, Tensor);

#[derive(Offloadable)]
enum Choice {
    Nothing,
    Tuple(Tensor),
    Named { r#type: Tensor, size: usize },
}

#[derive(Offloadable)]
struct Generic<'a, M, S, const N: usize>
where
    M: Sized,
{
    borrowed: &'a M,
    #[offload(skip)]
    _settings: S,
    array: [M; N],
    #[cfg(any())]
    absent: NoSuchType,
}

#[test]
fn structs_enums_and_generics_give_their_paths() {
    let pair = Pair(tensor(), tensor(), Unit, tensor());
    assert_eq!(paths(&pair), "0 3");
    assert!(!pair.1.data_ptr().is_null());
    let choices = [Choice::Nothing, Choice::Tuple(tensor()), Choice::Named { r#type: tensor(), size: 1 }];
    assert_eq!(paths(choices), "1 2.type");
    assert_eq!(
        paths(Generic { borrowed: &tensor(), _settings: std::io::stdout(), array: [tensor(), tensor()] }),
        "borrowed array.0 array.1"
    );
}

trait Head: Offloadable {}
impl Head for Tensor {}

#[derive(Offloadable)]
struct Containers {
    optional: (Option<Tensor>, Option<Tensor>),
    hashed: HashMap<String, Tensor>,
    sorted: BTreeMap<u32, Vec<Tensor>>,
    #[expect(clippy::type_complexity)]
    pointers: (Box<Tensor>, Rc<RefCell<Tensor>>, Arc<Mutex<Tensor>>, RwLock<Tensor>),
    head: Box<dyn Head>,
    plain: (f64, String, &'static str, Kind, Device, nn::LinearConfig, nn::ConvConfig, Vec<i64>),
}

#[test]
fn containers_are_walked() {
    let containers = Containers {
        optional: (None, Some(tensor())),
        hashed: [("b".into(), tensor()), ("a".into(), tensor())].into(),
        sorted: [(7, vec![tensor()])].into(),
        pointers: (Box::new(tensor()), Rc::new(tensor().into()), Arc::new(tensor().into()), tensor().into()),
        head: Box::new(tensor()),
        plain: (0.0, String::new(), "", Kind::Float, Device::Cpu, Default::default(), Default::default(), vec![1]),
    };
    let selected = patterns!(Containers, "optional.1", "hashed.a", "sorted.*.0", "pointers", "head.anything");
    assert_eq!(selected.len(), 5);
    assert_eq!(
        paths(containers),
        "optional.1 hashed.a hashed.b sorted.7.0 pointers.0 pointers.1 pointers.2 pointers.3 head"
    );
}

#[test]
fn every_tch_layer_shows_all_its_variables() {
    let vars = nn::VarStore::new(Device::Cpu);
    let at = |index: usize| vars.root() / index;
    let convolutions = (
        nn::conv1d(at(0), 2, 2, 1, Default::default()),
        nn::conv2d(at(1), 2, 2, 1, Default::default()),
        nn::conv3d(at(2), 2, 2, 1, Default::default()),
        nn::conv_transpose1d(at(3), 2, 2, 1, Default::default()),
        nn::conv_transpose2d(at(4), 2, 2, 1, Default::default()),
        nn::conv_transpose3d(at(5), 2, 2, 1, Default::default()),
    );
    let others = (
        nn::linear(at(6), 2, 2, Default::default()),
        nn::embedding(at(7), 2, 2, Default::default()),
        nn::layer_norm(at(8), vec![2], Default::default()),
        nn::group_norm(at(9), 1, 2, Default::default()),
        nn::batch_norm2d(at(10), 2, Default::default()),
    );
    assert_eq!(free_weights((convolutions, others), Config::new()).unwrap().len(), vars.len());
}

#[derive(Offloadable)]
struct Node {
    value: Tensor,
    next: Option<Rc<RefCell<Node>>>,
    #[offload(opaque)]
    branch: Option<Box<Branch>>,
}

#[derive(Offloadable)]
struct Branch(Node);

#[test]
fn recursive_types_and_circular_values_end() {
    let leaf = || Node { value: tensor(), next: None, branch: None };
    let node = Rc::new(RefCell::new(Node { branch: Some(Box::new(Branch(leaf()))), ..leaf() }));
    node.borrow_mut().next = Some(node.clone());
    assert_eq!(
        free_weights(&node, Config::new().include(patterns!(Node, "branch.0.value"))).unwrap(),
        ["branch.0.value"]
    );
    node.borrow_mut().next = None;
}

mod hostile {
    //! A renamed dependency, and a prelude whose names mean other things.
    #![no_implicit_prelude]
    #![allow(dead_code, non_camel_case_types)]
    use ::flextensor as renamed;

    struct Option;
    struct Some;
    struct str;
    struct visitor;

    #[derive(renamed::Offloadable)]
    #[offload(crate = renamed, bound = "T::Item: renamed::Offloadable")]
    pub struct Projected<T: ::std::iter::Iterator>(pub T::Item);

    impl Projected<::std::iter::Empty<::tch::Tensor>> {
        #[renamed::offload_block(crate = renamed)]
        pub fn count(&self) -> usize {
            self.0.numel()
        }
    }
}

#[test]
fn the_output_is_hygienic() {
    let projected = hostile::Projected(tensor());
    assert_eq!((projected.count(), paths(&projected).as_str()), (4, "0"));
}

#[derive(Offloadable)]
struct Attention {
    query: Tensor,
    key: Tensor,
}

#[derive(Offloadable)]
struct Layer {
    #[offload(rename = "self_attn")]
    attention: Attention,
    #[offload(flatten)]
    mlp: Pair,
    #[offload(resident)]
    norm: Tensor,
}

#[derive(Offloadable)]
struct Model {
    layers: Vec<Layer>,
}

fn model() -> Model {
    let attention = || Attention { query: tensor(), key: tensor() };
    let layer = |_| Layer { attention: attention(), mlp: Pair(tensor(), tensor(), Unit, tensor()), norm: tensor() };
    Model { layers: (0..2).map(layer).collect() }
}

#[test]
fn attributes_and_patterns_decide_what_may_stream() {
    let free = |config| free_weights(model(), config).unwrap().join(" ");
    assert_eq!(
        free(Config::new().include(patterns!(Model, "layers.1"))),
        "layers.1.self_attn.query layers.1.self_attn.key layers.1.0 layers.1.3"
    );
    let config = Config::new().include(patterns!(Model, "class:Attention")).exclude(patterns!(Model, "*.k?y"));
    assert_eq!(free(config), "layers.0.self_attn.query layers.1.self_attn.query");
    // A type from another crate.
    assert_eq!(patterns!(Stack, "layers.*.bias", "class:Linear"), ["layers.*.bias", "class:Linear"]);
}

#[test]
fn a_pattern_that_matches_nothing_or_excludes_too_much_is_an_error() {
    assert_fails(
        free_weights(model(), Config::new().include(["layers.*.self_atn"])),
        &["matches no weight", "did you mean `self_attn`"],
    );
    assert_fails(free_weights(model(), Config::new().exclude(["class:Atention"])), &["did you mean `Attention`"]);
    let fixture = Fixture::new(Device::Cpu, Stack::of(8));
    let excluded = fixture.load_with(config(Device::Cpu, 3 * MATRIX).exclude(["layers.0", "layers.1", "layers.2"]));
    assert_fails(excluded, &["must stay resident", "smallest that works"]);
}
