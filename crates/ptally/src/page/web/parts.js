// Unpacks the page's data. part.rs describes the form.

/** @typedef {{document: any, columns: Float64Array[]}} Part */

/** @type {Map<string, Promise<Part>>} */
const unpacked = new Map();

/** @param {string} name */
export function hasPart(name) {
  return document.getElementById(`part-${name}`) !== null;
}

/**
 * Unpacks a part, once.
 * @param {string} name
 */
export function readPart(name) {
  const part = unpacked.get(name) ?? unpack(name);
  unpacked.set(name, part);
  return part;
}

/** @param {string} name */
async function inflate(name) {
  const text = atob(document.getElementById(`part-${name}`)?.textContent ?? "");
  const packed = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) packed[i] = text.charCodeAt(i);
  const stream = new DecompressionStream("deflate");
  const writer = stream.writable.getWriter();
  const [plain] = await Promise.all([
    new Response(stream.readable).arrayBuffer(),
    writer.write(packed),
    writer.close(),
  ]);
  return new Uint8Array(plain);
}

/**
 * @param {string} name
 * @returns {Promise<Part>}
 */
async function unpack(name) {
  const bytes = await inflate(name);
  let at = 0;
  // Multiplies where C would shift, because JavaScript's shifts keep only 32 bits.
  const integer = () => {
    const first = bytes[at++];
    let magnitude = (first & 0x7f) >> 1;
    for (let byte = first, scale = 64; byte >= 0x80; scale *= 128) {
      byte = bytes[at++];
      magnitude += (byte & 0x7f) * scale;
    }
    return first & 1 ? -magnitude - 1 : magnitude;
  };
  const length = integer();
  const text = new TextDecoder().decode(bytes.subarray(at, at + length));
  at += length;
  const columns = [];
  while (at < bytes.length) {
    const column = new Float64Array(integer());
    for (let i = 0; i < column.length; i++) column[i] = integer();
    columns.push(column);
  }
  return { document: JSON.parse(text), columns };
}
