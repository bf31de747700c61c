import { CudaDriverError } from "../../../../../../src/engine/local/backends/torch/install/cuda-driver-api.ts";

export const H100 = { name: "NVIDIA H100", computeCapability: 9, totalBytes: 85e9 };
export const RTX_4090 = { name: "NVIDIA GeForce RTX 4090", computeCapability: 8.9, totalBytes: 25e9 };

export function createDriverLoader({ devices = [H100], version = 13_000, initResult = 0 } = {}) {
  return () => ({
    initialize() {
      if (initResult) throw new CudaDriverError(`cuInit returned error ${initResult}`, initResult);
    },
    getVersion: () => version,
    getDeviceCount: () => devices.length,
    getDeviceProperties: (index) => devices[index],
  });
}
