//! Choosing where to compute.

use anyhow::{Result, ensure};
use burn::tensor::{Device, FloatDType, Tensor, TensorData};
use dawnwatch_core::config::{FloatType, GpuSharing, Hardware, Kernels, Unsupported};
use dawnwatch_kernels::{Precision, has_bf16};

use super::gpu;

/// A device, and the kernels that run on it.
#[derive(Clone, Debug)]
pub struct Compute {
    pub device: Device,
    pub kernels: Kernels,
    /// What convolutions and linear layers are computed in.
    pub dtype: FloatType,
    /// The GPU's name and backend; `None` on the CPU.
    pub gpu: Option<String>,
    /// Whether products in f32 may round their operands to TF32.
    pub has_tf32: bool,
}

fn burn_type(dtype: FloatType) -> FloatDType {
    match dtype {
        FloatType::Fp32 => FloatDType::F32,
        FloatType::Fp16 => FloatDType::F16,
        FloatType::Bf16 => FloatDType::BF16,
    }
}

/// Has no effect once the process's pool has been used.
pub fn size_thread_pool(threads: Option<usize>) {
    let _already_sized = rayon::ThreadPoolBuilder::new().num_threads(threads.unwrap_or(0)).build_global();
}

impl Compute {
    /// A device for each of this process's replicas, and at least one.
    pub fn for_replicas(hardware: &Hardware, sharing: GpuSharing) -> Result<Vec<Self>> {
        size_thread_pool(hardware.threads);
        let mut computes: Vec<_> = gpu::find(hardware, sharing)?.into_iter().map(Self::on_gpu).collect();
        if computes.is_empty() {
            computes = vec![Self::cpu(hardware.kernels); hardware.cpu_replicas.unwrap_or(1)];
        }
        let dtype = hardware.dtype.unwrap_or_default();
        let Some(unsupported) = computes.iter().find(|compute| !compute.supports(dtype)) else {
            return Ok(computes.into_iter().map(|compute| Self { dtype, ..compute }).collect());
        };
        let remedy = if unsupported.is_cpu() {
            "It needs a GPU, or for bf16 a CPU with AVX512-BF16; --kernels stock emulates it, slowly"
        } else {
            "Another --dtype or --device may work"
        };
        ensure!(
            !hardware.requires_dtype,
            Unsupported(format!("--dtype {dtype} is not supported on {unsupported}. {remedy}"))
        );
        log::warn!("--dtype {dtype} is not supported on {unsupported}, so everything is computed in fp32. {remedy}");
        Ok(computes)
    }

    /// In bf16, if that is known to be faster here.
    pub fn at_its_fastest(self) -> Self {
        let gains = self.kernels == Kernels::Tuned && Precision::fastest() == Precision::Bf16;
        Self { dtype: if gains { FloatType::Bf16 } else { self.dtype }, ..self }
    }

    fn supports(&self, dtype: FloatType) -> bool {
        match self.kernels {
            _ if dtype == FloatType::Fp32 => true,
            Kernels::Tuned => dtype == FloatType::Bf16 && has_bf16(),
            Kernels::Stock => self.device.supports_dtype(burn_type(dtype)),
        }
    }

    pub fn cpu(kernels: Kernels) -> Self {
        Self { device: Device::flex(), kernels, dtype: FloatType::Fp32, gpu: None, has_tf32: false }
    }

    fn on_gpu(gpu::Gpu { device, name, has_tf32 }: gpu::Gpu) -> Self {
        Self { gpu: Some(name), device, kernels: Kernels::Stock, dtype: FloatType::Fp32, has_tf32 }
    }

    pub fn is_cpu(&self) -> bool {
        self.gpu.is_none()
    }

    pub fn tensor<const D: usize>(&self, values: Vec<f32>, dims: [usize; D]) -> Tensor<D> {
        Tensor::from_data(TensorData::new(values, dims), &self.device)
    }

    /// As [`Self::tensor`], through pinned memory where that lets the copy run beside other work.
    pub fn upload<const D: usize>(&self, values: Vec<f32>, dims: [usize; D]) -> Tensor<D> {
        let mut data = TensorData::new(values, dims);
        self.device.staging(std::iter::once(&mut data));
        Tensor::from_data(data, &self.device)
    }

    /// In the type that convolutions are computed in.
    pub fn narrowed<const D: usize>(&self, tensor: Tensor<D>) -> Tensor<D> {
        tensor.cast(burn_type(self.dtype))
    }

    /// A tensor with one axis.
    pub fn flat(&self, values: Vec<f32>) -> Tensor<1> {
        let len = values.len();
        self.tensor(values, [len])
    }

    /// Frees memory kept for reuse; for when the image size changes or work pauses.
    pub fn release_memory(&self) {
        dawnwatch_kernels::release_spare();
        self.device.memory_cleanup();
    }
}
