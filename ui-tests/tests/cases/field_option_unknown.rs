#[derive(flextensor::Offloadable)]
struct Layer {
    #[offload(skipp)]
    weight: tch::Tensor,
}

fn main() {}
