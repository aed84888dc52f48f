#[derive(flextensor::Offloadable)]
struct Layer {
    #[offload(rename = "a.b")]
    weight: tch::Tensor,
}

fn main() {}
