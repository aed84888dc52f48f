#[derive(flextensor::Offloadable)]
struct Layer {
    up: tch::nn::Linear,
}

impl Layer {
    #[flextensor::offload_block(label = "a")]
    fn forward(&self) {}
}

fn main() {}
