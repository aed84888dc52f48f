struct Layer;

impl Layer {
    #[flextensor::offload_block]
    fn forward(&self) {}
}

fn main() {}
