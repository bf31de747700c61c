import type { Diagnosis } from "../engine/local/doctor.ts";
import type { JobOptions } from "../util/progress.ts";

export type { Diagnosis };

export interface DoctorOptions extends JobOptions {
  /** Rebuilds the CPU kernels. */
  rebuild?: boolean;
}

/** Reports the available devices and kernels, and any missing dependency. */
export async function doctor(options: DoctorOptions = {}): Promise<Diagnosis> {
  return (await import("../engine/local/doctor.ts")).diagnose(options);
}
