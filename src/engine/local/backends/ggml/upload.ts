import { BYTES_PER_VALUE } from "../../../../model/safetensors/floats.ts";
import type { Weights } from "../../../../model/safetensors/tensors.ts";
import { FormatError } from "../../../../util/errors.ts";
import { callAsync, TYPE_IDS } from "./runtime/binding.ts";
import type { Device } from "./runtime/device.ts";
import type { Tensor } from "./runtime/tensor.ts";

const CHUNK_ELEMENT_COUNT = 1 << 19;

/** Copies the first `rowCount` rows of the file's tensor `name` to the device, converted to the type of `target`. */
export async function uploadTensor(
  device: Device,
  file: Weights,
  name: string,
  target: Tensor,
  rowCount: number,
): Promise<void> {
  const { ggml } = device;
  const { dtype } = file.getInfo(name);
  const columnCount = target.shape[0];
  const rowBytes = columnCount * BYTES_PER_VALUE[dtype];
  const chunkRowCount = Math.min(rowCount, Math.ceil(CHUNK_ELEMENT_COUNT / columnCount));
  const needsConversion = dtype.toLowerCase() !== target.type;
  const storedBytes = Buffer.allocUnsafeSlow(chunkRowCount * rowBytes);
  const f32Bytes =
    needsConversion && dtype !== "F32" ? Buffer.allocUnsafeSlow(chunkRowCount * columnCount * 4) : storedBytes;
  const convertedBytes = needsConversion ? Buffer.allocUnsafeSlow(chunkRowCount * target.strides[1]) : storedBytes;

  for (let row = 0; row < rowCount; row += chunkRowCount) {
    const count = Math.min(chunkRowCount, rowCount - row);
    await file.read(name, storedBytes.subarray(0, count * rowBytes), row * rowBytes);
    if (f32Bytes !== storedBytes)
      ggml[dtype === "F16" ? "fp16_to_fp32_row" : "bf16_to_fp32_row"](storedBytes, f32Bytes, count * columnCount);
    // 16-bit weights propagate a NaN to the output, but quantization of weights or activations can hide one.
    if (!target.type.endsWith("f16") && !areAllFinite(new Float32Array(f32Bytes.buffer, 0, count * columnCount))) {
      throw new FormatError(`${file.source}: ${name} has values that are not finite`);
    }
    if (needsConversion)
      await callAsync(ggml.quantize_chunk, TYPE_IDS[target.type], f32Bytes, convertedBytes, 0, count, columnCount, 0);
    const bytes = convertedBytes.subarray(0, count * target.strides[1]);
    await device.withLock(() => device.write(target, bytes, row * target.strides[1]));
  }
}

function areAllFinite(values: Float32Array): boolean {
  for (let i = 0; i < values.length; i++) if (!Number.isFinite(values[i])) return false;
  return true;
}
