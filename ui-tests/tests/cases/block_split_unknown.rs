#[derive(flextensor::Offloadable)]
struct Layer;

impl Layer {
    #[flextensor::offload_block(chunks = flextensor::memory::Chunks::auto(), split(y))]
    fn forward(&self, _x: &tch::Tensor) {}
}

fn main() {}
