#[derive(flextensor::Offloadable)]
struct Layer {
    up: tch::nn::Linear,
}

impl Layer {
    #[flextensor::offload_block]
    const SIZE: usize = 1;
}

fn main() {}
