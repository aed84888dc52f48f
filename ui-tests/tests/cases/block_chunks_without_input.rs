#[derive(flextensor::Offloadable)]
struct Layer;

impl Layer {
    #[flextensor::offload_block(chunks = flextensor::memory::Chunks::auto())]
    fn forward(&self) {}
}

fn main() {}
