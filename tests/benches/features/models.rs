//! Models of many shapes, each through `load`.

use crate::bert::Bert;
use crate::race::{self, Race, config};
use flextensor::{Block, Budget, Checkpoint, Offloadable, Runtime, offload_block};
use flextensor_tests::{Fixture, assert_same, bytes_of, median_seconds, medians, write_raw};
use std::cell::LazyCell;
use std::io::Write;
use std::path::PathBuf;
use tch::kind::FLOAT_CPU;
use tch::{Device, Tensor, nn};

pub fn linear(vs: nn::Path, inputs: i64, outputs: i64) -> nn::Linear {
    nn::linear(vs, inputs, outputs, nn::LinearConfig { bias: false, ..Default::default() })
}

/// Layers from each width to the next.
#[derive(Offloadable)]
pub struct Chain(pub Vec<nn::Linear>);

impl Chain {
    pub fn of(widths: &[i64]) -> impl Fn(&nn::Path) -> Self + Copy {
        move |vs| Self(widths.windows(2).enumerate().map(|(at, pair)| linear(vs / at, pair[0], pair[1])).collect())
    }

    #[offload_block]
    pub fn forward(&self, rows: i64) -> Tensor {
        let x = Tensor::ones([rows, self.0[0].ws.size()[1]], (self.0[0].ws.kind(), Device::Cpu));
        bare(&self.0, &x)
    }
}

/// A chain's layers without a block.
pub fn bare(layers: &[nn::Linear], x: &Tensor) -> Tensor {
    layers.iter().fold(x.shallow_clone(), |x, layer| x.apply(layer).cos())
}

/// Eight layers, each of which picks two of sixteen experts.
#[derive(Offloadable)]
struct Mixture(#[offload(on_demand)] Vec<Expert>);

#[derive(Offloadable)]
struct Expert(nn::Linear, nn::Linear);

impl Expert {
    #[offload_block]
    fn forward(&self, x: &Tensor) -> Tensor {
        x.apply(&self.0).cos().apply(&self.1).cos()
    }
}

impl Mixture {
    fn new(vs: &nn::Path) -> Self {
        Self(
            (0..128).map(|at| Expert(linear(vs / (2 * at), 768, 1536), linear(vs / (2 * at + 1), 1536, 768))).collect(),
        )
    }

    /// Without `announces`, the runtime learns of a layer's second expert only when that is called.
    fn forward(&self, pass: usize, announces: bool) -> Tensor {
        let choose = |turn: usize| &self.0[turn / 2 * 16 + (pass * 16 + turn + 1).pow(2) * 2_654_435_761 / 65_536 % 16];
        (0..8).fold(Tensor::ones([1, 768], FLOAT_CPU), |x, layer| {
            let chosen = [choose(2 * layer), choose(2 * layer + 1)];
            let _block = announces.then(|| Block::enter("chosen", &chosen));
            chosen.iter().fold(x, |x, expert| expert.forward(&x))
        })
    }
}

#[derive(Offloadable)]
struct UNet(Vec<nn::Conv2D>);

impl UNet {
    fn new(vs: &nn::Path) -> Self {
        let down = [3, 64, 128, 256, 512, 1024].windows(2).flat_map(|pair| [(pair[0], pair[1]), (pair[1], pair[1])]);
        let up = [512, 256, 128, 64].into_iter().flat_map(|width| [(3 * width, width), (width, width)]);
        let config = nn::ConvConfig { padding: 1, bias: false, ..Default::default() };
        Self(
            down.chain(up)
                .enumerate()
                .map(|(at, (inputs, outputs))| nn::conv2d(vs / at, inputs, outputs, 3, config))
                .collect(),
        )
    }

    #[offload_block]
    fn forward(&self, side: i64) -> Tensor {
        let (mut x, mut skips) = (Tensor::ones([1, 3, side, side], FLOAT_CPU), Vec::new());
        for (level, pair) in self.0.chunks(2).enumerate() {
            if (1..5).contains(&level) {
                skips.push(x.shallow_clone());
                x = x.max_pool2d_default(2);
            } else if let Some(skip) = skips.pop() {
                x = Tensor::cat(&[x.upsample_nearest2d(&skip.size()[2..], None, None), skip], 1);
            }
            x = x.apply(&pair[0]).relu().apply(&pair[1]).relu();
        }
        x
    }
}

/// Made only if a case that needs it is wanted.
fn fixture<M: Offloadable, F: Fn(&nn::Path) -> M>(
    construct: F,
) -> LazyCell<Fixture<M, F>, impl FnOnce() -> Fixture<M, F>> {
    LazyCell::new(|| Fixture::new(Device::Cpu, construct))
}

fn time<M: Offloadable, F: Fn(&nn::Path) -> M>(
    fixture: &LazyCell<Fixture<M, F>, impl FnOnce() -> Fixture<M, F>>,
    (name, peer): (&str, &str),
    (share, uses): (f64, f64),
    forward: impl Fn(&M, usize) -> Tensor,
) {
    if !race::is_wanted(name) {
        return;
    }
    let model = fixture.load_with(config(share)).unwrap();
    let race = Race { name, checkpoint: &fixture.path(), runtime: model.runtime(), uses, peer: Some(peer) };
    race.run(|pass| forward(&model, pass), |pass| forward(&fixture.plain, pass));
}

pub fn run() {
    let _no_grad = tch::no_grad_guard();
    race::header();
    if let Some(folder) = std::env::var_os("BERT").map(PathBuf::from) {
        let checkpoint =
            || Checkpoint::new(&folder).rename(|key| key.replace(".gamma", ".weight").replace(".beta", ".bias"));
        let load = |config| Runtime::new(config).unwrap().load(checkpoint(), Bert::new).unwrap();
        let plain = load(config(1.0).enabled(false));
        for tokens in [8, 256] {
            let (model, name, peer) = (load(config(0.25)), format!("BERT, {tokens} tokens"), format!("bert:{tokens}"));
            let race = Race {
                name: &name,
                checkpoint: &folder.join("model.safetensors"),
                runtime: model.runtime(),
                uses: 1.0,
                peer: Some(&peer),
            };
            race.run(|_| model.forward(tokens), |_| plain.forward(tokens));
        }
    }
    for depth in [1000, 10_000] {
        let (widths, name) = (vec![32; depth + 1], format!("{depth} tensors of 4 KiB"));
        let tiny = fixture(Chain::of(&widths));
        for share in [1.0, 0.25] {
            time(&tiny, (&name, "chain:1"), (share, 1.0), |model, _| model.forward(1));
        }
    }
    let mixture = fixture(Mixture::new);
    for (name, announces) in [("Experts, 2 of 16", false), ("Experts, both announced", true)] {
        time(&mixture, (name, "mixture:1"), (0.25, 0.125), |model, pass| model.forward(pass, announces));
    }
    drop(mixture);
    let unet = fixture(UNet::new);
    // Two of its weights, which follow each other, take 53% together.
    for (side, share) in [(32, 0.5), (32, 0.75), (128, 0.5)] {
        time(&unet, (&format!("UNet, {side} pixels"), &format!("unet:{side}")), (share, 1.0), |model, _| {
            model.forward(side)
        });
    }
    let widths = [&[1024; 31][..], &[8192, 6144], &[1024; 5]].concat();
    let lopsided = fixture(Chain::of(&widths));
    time(&lopsided, ("One tensor is half", "chain:1"), (0.75, 1.0), |model, _| model.forward(1));

    let odd = LazyCell::new(|| {
        let odd = Fixture::new(Device::Cpu, Chain::of(&[2047; 41]));
        let names: Vec<_> = (0..40).map(|at| format!("{at}.weight")).collect();
        let tensors = names
            .iter()
            .zip(&odd.plain.0)
            .map(|(name, layer)| (name.as_str(), "F32", layer.ws.size(), bytes_of(&layer.ws)));
        write_raw(&odd.path(), 3, &tensors.collect::<Vec<_>>());
        odd
    });
    for rows in [1, 128] {
        time(&odd, (&format!("f32 at odd offsets, {rows} rows"), &format!("chain:{rows}")), (0.25, 1.0), |model, _| {
            model.forward(rows)
        });
    }
}

/// No resident model can be built, so the floor is that of the disk. The layers are alike, which reads cannot tell.
pub fn run_huge() {
    const SIDE: i64 = 4096;
    let ram = flextensor::memory::Usage::of(Device::Cpu).unwrap().total_bytes;
    let (layer, folder) = (bytes_of(&(Tensor::randn([SIDE, SIDE], FLOAT_CPU) / 64.0)), tempfile::tempdir().unwrap());
    let (depth, free) = (ram as usize / layer.len() * 11 / 10, rustix::fs::statvfs(folder.path()).unwrap());
    assert!(free.f_bavail * free.f_frsize > ram * 13 / 10, "the temporary folder has too little room");
    let entry = |at: usize| {
        let range = [at * layer.len(), (at + 1) * layer.len()];
        format!(r#""{at}.weight":{{"dtype":"F32","shape":[{SIDE},{SIDE}],"data_offsets":{range:?}}}"#)
    };
    let header = format!("{{{}}}", (0..depth).map(entry).collect::<Vec<_>>().join(","));
    let (header, path) =
        (format!("{header:0$}", (header.len() + 8).next_multiple_of(64) - 8), folder.path().join("model.safetensors"));
    let mut file = std::fs::File::create(&path).unwrap();
    file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    for _ in 0..depth {
        file.write_all(&layer).and_then(|()| file.sync_data()).unwrap();
        rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
    }

    let (_no_grad, widths) = (tch::no_grad_guard(), vec![SIDE; depth + 1]);
    let matrix = Tensor::from_data_size(&layer, &[SIDE, SIDE], tch::Kind::Float);
    let expected = Chain((0..depth).map(|_| nn::Linear { ws: matrix.shallow_clone(), bs: None }).collect()).forward(1);
    let model =
        Runtime::new(config(1.0).budget(Budget::Bytes(ram / 4))).unwrap().load(&path, Chain::of(&widths)).unwrap();
    let pass = || median_seconds(1, || assert_same(&model.forward(1), &expected));
    let race =
        Race { name: "Larger than RAM", checkpoint: &path, runtime: model.runtime(), uses: 1.0, peer: Some("chain:1") };
    race::header();
    race.print(pass(), medians((0..5).map(|_| race.beside_floors(pass(), 0.0, || ()))));
}
