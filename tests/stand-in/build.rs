//! Compiles the unpacking kernel for the host, and names the library as the driver is named.

fn main() {
    println!("cargo::rerun-if-changed=src/warp.cpp");
    println!("cargo::rerun-if-changed=../../flextensor/src/devices/cuda/unpack.cu");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so");
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        .opt_level(2)
        .flags(["-fno-strict-aliasing", "-Wno-unknown-pragmas", "-Wno-parentheses"])
        .include("../../flextensor/src/devices/cuda")
        .file("src/warp.cpp")
        .compile("warp");
}
