import { z } from "zod";

export type DeviceName = "auto" | "cpu" | "cuda" | `cuda:${number}` | "metal" | "vulkan";

export const deviceSchema = z
  .string()
  .regex(/^(auto|cpu|cuda(:\d{1,3})?|metal|vulkan)$/, "expected auto, cpu, cuda, cuda:N, metal or vulkan") as z.ZodType<
  DeviceName,
  DeviceName
>;

/** Undefined unless `device` names an NVIDIA GPU. */
export function getCudaIndex(device: DeviceName): number | undefined {
  return device.startsWith("cuda") ? Number(device.split(":")[1] ?? 0) : undefined;
}
