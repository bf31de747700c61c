import type { TorchModel } from "../adapted-model.ts";
import type { AttentionResult } from "../ops/attention.ts";
import { LibtorchError } from "../runtime/library.ts";
import type { Tensor, TorchDevice } from "../runtime/tensor.ts";
import { attendInBuckets, shouldUseBuckets } from "./bucketed.ts";
import { attendWithCudnn } from "./cudnn.ts";
import { attendWithFlash } from "./flash.ts";
import { attendPortably } from "./portable.ts";
import type { AttendToSegments, Segments } from "./segments.ts";
import { passesCudnnSelfTest } from "./self-test.ts";

/** FlashAttention 2's requirements. Consumer GPUs lack its backward pass for heads wider than 192. */
export function supportsFlashAttention({
  device,
  precision,
  config,
}: Pick<TorchModel, "device" | "precision" | "config">): boolean {
  return device.computeCapability >= 8 && precision !== "f32" && config.headDim % 8 === 0 && config.headDim <= 192;
}

export function selectAttention(model: TorchModel): AttendToSegments {
  return supportsFlashAttention(model) ? attendWithFlash : attendPortably;
}

/** For the causal segments of a whole pass, whose log-sum-exp nothing reads. */
export function selectPassAttention(
  model: TorchModel,
  segments: Segments,
): (query: Tensor, key: Tensor, value: Tensor) => Required<AttentionResult> {
  const hasFastCudnn =
    supportsFlashAttention(model) &&
    model.config.headDim <= 128 &&
    [9, 10].includes(Math.floor(model.device.computeCapability));
  if (hasFastCudnn && shouldUseBuckets(segments) && isCudnnUsable(model.device))
    return (...inputs) => attendInBuckets(attendWithCudnn, ...inputs, segments);
  const attendToSegments = selectAttention(model);
  return (...inputs) => attendToSegments(...inputs, segments);
}

const cudnnUsability = new WeakMap<TorchDevice, boolean>();

/** cuDNN loads further libraries and compiles its kernels at run time. Where that fails, flash gives the same results. */
export function isCudnnUsable(device: TorchDevice): boolean {
  return cudnnUsability.getOrInsertComputed(device, () => {
    try {
      return passesCudnnSelfTest(device);
    } catch (error) {
      if (error instanceof LibtorchError) return false;
      throw error;
    }
  });
}
