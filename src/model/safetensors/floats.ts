export const BYTES_PER_VALUE = { F32: 4, F16: 2, BF16: 2 } as const;

export type FloatType = keyof typeof BYTES_PER_VALUE;

export function isFloatType(dtype: string): dtype is FloatType {
  return Object.hasOwn(BYTES_PER_VALUE, dtype);
}

export function computeByteLength(shape: readonly number[], dtype: FloatType): number {
  return shape.reduce((product, length) => product * length, BYTES_PER_VALUE[dtype]);
}

/** Converts little-endian values to float32, exactly. Aligned F32 input is viewed, not copied. */
export function toFloat32(bytes: Uint8Array, dtype: FloatType): Float32Array {
  const bytesPerValue = BYTES_PER_VALUE[dtype];
  const { buffer, byteOffset } = bytes.byteOffset % bytesPerValue === 0 ? bytes : new Uint8Array(bytes);
  const length = bytes.length / bytesPerValue;
  if (dtype === "F32") return new Float32Array(buffer, byteOffset, length);
  if (dtype === "F16") return new Float32Array(new Float16Array(buffer, byteOffset, length));

  // A bfloat16 is the upper 16 bits of a float32.
  const upperBits = new Uint16Array(buffer, byteOffset, length);
  const bits = new Uint32Array(length);
  for (let i = 0; i < length; i++) bits[i] = upperBits[i] << 16;
  return new Float32Array(bits.buffer);
}
