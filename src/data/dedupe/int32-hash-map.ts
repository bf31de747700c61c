/** A map from well-mixed 32-bit hashes to non-negative integers. An entry uses 8 bytes; a Map's uses about 40. */
export class Int32HashMap {
  /** Pairs of key and value + 1, so that 0 marks a free slot. */
  private slots = new Int32Array(2 ** 8);
  private size = 0;

  /** −1 if the key is absent. */
  get(key: number): number {
    return this.slots[this.findSlot(key) + 1] - 1;
  }

  set(key: number, value: number): void {
    const offset = this.findSlot(key);
    if (this.slots[offset + 1] === 0) this.size++;
    this.slots[offset] = key;
    this.slots[offset + 1] = value + 1;
    if (this.size > 0.85 * (this.slots.length / 2)) this.grow();
  }

  private findSlot(key: number): number {
    const { slots } = this;
    const mask = slots.length - 2;
    let offset = key & mask;
    while (slots[offset + 1] !== 0 && slots[offset] !== key) offset = (offset + 2) & mask;
    return offset;
  }

  private grow(): void {
    const oldSlots = this.slots;
    this.slots = new Int32Array(2 * oldSlots.length);
    this.size = 0;
    for (let offset = 0; offset < oldSlots.length; offset += 2)
      if (oldSlots[offset + 1] !== 0) this.set(oldSlots[offset], oldSlots[offset + 1] - 1);
  }
}
