#[derive(flextensor::Offloadable)]
struct Layer {
    up: tch::nn::Linear,
}

impl Layer {
    #[flextensor::offload_block]
    fn forward() {}
}

fn main() {}
