// A program for the JavaScript SDK.
const { Sandbox } = require("e2b");

async function main() {
  let sandbox = await Sandbox.create(process.env.TEMPLATE, { envs: { GREETING: "hello" }, metadata: { sdk: "js" } });
  await sandbox.files.write("a b/note", "kept");
  console.log((await sandbox.commands.run("echo $GREETING $(cat 'a b/note')")).stdout.trim());
  console.log(...(await sandbox.files.list("a b")).map((each) => each.name), await sandbox.files.exists("nothing"));
  console.log(await (await fetch(await sandbox.downloadUrl("a b/note"))).text());
  await (sandbox.pause ? sandbox.pause() : sandbox.betaPause());
  console.log(...(await Sandbox.list().nextItems()).map((each) => each.state));
  sandbox = await Sandbox.connect(sandbox.sandboxId);
  await sandbox.setTimeout(100_000);
  console.log(await sandbox.files.read("a b/note"), (await sandbox.getInfo()).metadata.sdk);
  console.log(await sandbox.commands.run("exit 3").catch((failure) => failure.exitCode));
  console.log(await Sandbox.kill(sandbox.sandboxId), await sandbox.isRunning());
}

main();
