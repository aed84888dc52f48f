fn main() {
    let _ = flextensor::patterns!(tch::nn::Linear, "wieght");
}
