const assert = require("node:assert");
const os = require("node:os");
const test = require("node:test");
const { sum } = require("./out/sum.js");

test("the compiled code adds", () => assert.equal(sum([1, 2, 3]), 6));
test("the system has a user and processors", () => assert.ok(os.userInfo().username && os.cpus().length));
