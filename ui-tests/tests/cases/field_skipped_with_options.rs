#[derive(flextensor::Offloadable)]
struct Layer {
    #[offload(skip, resident)]
    weight: tch::Tensor,
}

fn main() {}
