foreach name : ['generate', 'infer', 'serve', 'train']
  executable(name, name + '.c', dependencies: [mpcrt, threads])
endforeach
