# Threads that each build large strings in turn and keep a few. Prints 0 when it is ready, and
# evaluates each line of its input.
$stdout.sync = true
kept = []
8.times do
  done = Queue.new
  Thread.new do
    rows = Array.new(3000) { |number| number.to_s.ljust(4000, "x") }
    rows.each_with_index { |row, index| index % 500 == 499 ? kept << row : row.clear }
    done << true
    sleep
  end
  done.pop
end
puts 0
while (line = $stdin.gets)
  eval(line)
  puts 0
end
