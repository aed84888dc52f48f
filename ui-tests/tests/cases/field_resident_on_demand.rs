#[derive(flextensor::Offloadable)]
struct Layer {
    #[offload(resident, on_demand)]
    weight: tch::Tensor,
}

fn main() {}
