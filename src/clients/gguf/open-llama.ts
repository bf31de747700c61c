// Loads the prebuilt llama.cpp for a device. Its CUDA build is not installed, so NVIDIA GPUs use the Vulkan build.
import { getLlama, type Llama, LlamaLogLevel, type LlamaOptions, NoBinaryFoundError } from "node-llama-cpp";
import { UnsupportedError } from "../../util/errors.ts";

function selectBuild(device: string): LlamaOptions["gpu"] {
  if (device === "auto") return { type: "auto", exclude: ["cuda"] };
  if (device === "cpu") return false;
  if (device === "cuda" || device === "vulkan") return "vulkan";
  if (device === "metal") return "metal";
  // Vulkan's device indices need not match CUDA's, so cuda:N could select the wrong GPU.
  throw new UnsupportedError(
    `device ${device} is not supported for a GGUF model, which runs on Vulkan. Set device to vulkan, and GGML_VK_VISIBLE_DEVICES to the GPU's Vulkan index`,
  );
}

/** Only `auto` falls back to the CPU. */
export async function openLlama(device: string, maxThreads?: number): Promise<Llama> {
  const gpu = selectBuild(device);
  const options = { build: "never", skipDownload: true, gpu, maxThreads, logLevel: LlamaLogLevel.error } as const;
  if (typeof gpu !== "string") return getLlama(options);
  const llama = await getLlama(options).catch((error) => {
    if (!(error instanceof NoBinaryFoundError)) throw error;
  });
  if (llama && (await llama.getGpuDeviceNames()).length > 0) return llama;
  throw new UnsupportedError(
    `device ${device} runs a GGUF model on llama.cpp's ${gpu} build, which found no GPU. Install the GPU's ${gpu} driver, or set device to cpu`,
  );
}
