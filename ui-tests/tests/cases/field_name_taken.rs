#[derive(flextensor::Offloadable)]
struct Layer {
    weight: tch::Tensor,
    #[offload(rename = "weight")]
    other: tch::Tensor,
}

fn main() {}
