#[derive(flextensor::Offloadable)]
struct Layer {
    weight: tch::Tensor,
    log: std::fs::File,
}

fn main() {}
