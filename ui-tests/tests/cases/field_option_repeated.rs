#[derive(flextensor::Offloadable)]
struct Layer {
    #[offload(resident, resident)]
    weight: tch::Tensor,
}

fn main() {}
