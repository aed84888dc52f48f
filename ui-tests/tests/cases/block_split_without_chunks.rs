#[derive(flextensor::Offloadable)]
struct Layer;

impl Layer {
    #[flextensor::offload_block(split(_x))]
    fn forward(&self, _x: &tch::Tensor) {}
}

fn main() {}
