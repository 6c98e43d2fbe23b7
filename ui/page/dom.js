// Describes elements, and changes the document only where the description has changed. That keeps focus, scroll,
// selection and typed text across updates. Strings only ever become text nodes and attribute values.

import { visible } from "./text.js";

/**
 * Attributes, and also: `key`, which identifies an item of a list; `style`, an object of CSS properties; and event
 * handlers such as `onclick`.
 * @typedef {Record<string, unknown>} Props
 */
/** @typedef {{ tag: string, props: Props, children: Child[] }} Description */
/** @typedef {Description | string | number | false | null | undefined} Leaf */
/** @typedef {Leaf | Children} Child */
/** @typedef {{ [index: number]: Child, length: number, flat: unknown }} Children An array; JSDoc cannot recurse on one. */
/** @typedef {{ node: HTMLElement | Text, shown?: Description, children: Map<string, Mounted> }} Mounted */

/** @param {string} tag @param {Props} [props] @param {...Child} children @returns {Description} */
export function h(tag, props = {}, ...children) {
  return { tag, props, children };
}

/** Returns a function that makes `root` hold what it is given. @param {HTMLElement} root */
export function mount(root) {
  /** @type {Mounted} */
  const mounted = { node: root, children: new Map() };
  return (/** @type {Child} */ content) => {
    const focused = document.activeElement;
    patchChildren(mounted, [content]);
    // An element that is moved within its list loses the focus.
    if (focused instanceof HTMLElement && focused.isConnected && focused !== document.activeElement) {
      focused.focus({ preventScroll: true });
    }
  };
}

/**
 * Flattens children, and names each by its key or its place. Absent children keep their place.
 * @param {Child[]} children @param {string} path @param {Map<string, Description | string>} named
 */
function nameChildren(children, path, named) {
  children.forEach((child, index) => {
    if (child === null || child === undefined || child === false || child === "") return;
    if (Array.isArray(child)) {
      nameChildren(child, `${path}${index}.`, named);
    } else if (typeof child !== "object") {
      named.set(`${path}${index}`, visible(String(child)));
    } else if ("tag" in child) {
      const name = `${path}${child.tag}:${child.props.key ?? index}`;
      named.set(named.has(name) ? `${name}#${index}` : name, child);
    }
  });
  return named;
}

/** @param {Mounted} parent @param {Child[]} children */
function patchChildren(parent, children) {
  const wanted = nameChildren(children, "", new Map());
  for (const [name, child] of parent.children) {
    if (wanted.has(name)) continue;
    child.node.remove();
    parent.children.delete(name);
  }
  let next = parent.node.firstChild;
  for (const [name, description] of wanted) {
    const child = parent.children.get(name) ?? create(description);
    parent.children.set(name, child);
    patch(child, description);
    if (child.node === next) next = next.nextSibling;
    else parent.node.insertBefore(child.node, next);
  }
}

/** @param {Description | string} description @returns {Mounted} */
function create(description) {
  const node = typeof description === "string" ? new Text() : document.createElement(description.tag);
  return { node, children: new Map() };
}

/** @param {Mounted} mounted @param {Description | string} description */
function patch(mounted, description) {
  const { node, shown } = mounted;
  if (typeof description === "string") {
    if (node.nodeValue !== description) node.nodeValue = description;
    return;
  }
  // So a view can spare a large part the work, by giving the same description again.
  if (description === shown) return;
  const before = shown?.props ?? {};
  const element = /** @type {HTMLElement} */ (node);
  for (const name in { ...before, ...description.props }) {
    if (before[name] !== description.props[name]) setProp(element, name, description.props[name]);
  }
  mounted.shown = description;
  patchChildren(mounted, description.children);
}

/** @param {HTMLElement} element @param {string} name @param {unknown} value */
function setProp(element, name, value) {
  if (name === "key") return;
  if (name.startsWith("on")) {
    Reflect.set(element, name, value);
  } else if (name === "style") {
    // The content security policy forbids the attribute, and allows this.
    for (const [property, text] of Object.entries(value ?? {})) element.style.setProperty(property, String(text));
  } else if (value === false || value === null || value === undefined) {
    element.removeAttribute(name);
  } else {
    element.setAttribute(name, value === true ? "" : String(value));
  }
}
