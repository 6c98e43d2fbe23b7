// Plain text: escapes, counts and shell words.

/** Control characters other than tab and newline, and those that change the direction of text. */
const INVISIBLE = /(?![\t\n])[\p{Cc}\p{Bidi_Control}\u2028\u2029]/gu;

/** Spells out the characters with which a name could hide or reorder the text around it. @param {string} text */
export function visible(text) {
  return text.replace(INVISIBLE, (char) => `\\u${char.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

/** A program's output without its colour codes. @param {string} output */
export function withoutTerminalCodes(output) {
  // eslint-disable-next-line no-control-regex
  return output.replace(/\x1b\[[0-9;]*[mK]/g, "").replace(/\r\n?/g, "\n").trimEnd();
}

const NUMBERS = new Intl.NumberFormat("en");

/** @param {number} value */
export const number = (value) => NUMBERS.format(value);

/** Such as "1 node" or "1,200 nodes". @param {number} value @param {string} noun */
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

/** @param {string} id */
export const shortId = (id) => id.slice(0, 8);

/** Quotes one word for a shell. The result is one line with no invisible character. @param {string} word */
export function shellWord(word) {
  if (/^[\w@%+:,./-][\w@%+:,./=-]*$/.test(word)) return word;
  if (visible(word) === word && !/[\t\n]/.test(word)) return `'${word.replaceAll("'", "'\\''")}'`;
  const bytes = Array.from(new TextEncoder().encode(word), (byte) => {
    const char = String.fromCharCode(byte);
    return /[\w .-]/.test(char) ? char : `\\${byte.toString(8).padStart(3, "0")}`;
  });
  return `$'${bytes.join("")}'`;
}
