#[derive(flextensor::Offloadable)]
struct Layer {
    #[offload(flatten, rename = "w")]
    weight: tch::Tensor,
}

fn main() {}
