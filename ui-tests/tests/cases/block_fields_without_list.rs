#[derive(flextensor::Offloadable)]
struct Layer {
    up: tch::nn::Linear,
}

impl Layer {
    #[flextensor::offload_block(fields = "up")]
    fn forward(&self) {}
}

fn main() {}
